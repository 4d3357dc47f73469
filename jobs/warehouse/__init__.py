"""The only code that knows how files are stored, committed and locked, and how Delta and Feast are written."""
