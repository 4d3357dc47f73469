"""The only code that knows how files are stored, committed and locked; Delta and Feast."""
