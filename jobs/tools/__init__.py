"""What the commands beside the nightly run do."""
