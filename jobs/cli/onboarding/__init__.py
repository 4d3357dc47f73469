"""`gme init` and `gme check`: from a user's files to settings that work."""
