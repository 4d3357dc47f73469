"""The night's steps, warehouse access and the `gme` command."""
