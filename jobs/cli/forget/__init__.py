"""`gme forget`."""
