"""The `gme` command: its flags in `flags/`, and a file or folder for each command's work."""
