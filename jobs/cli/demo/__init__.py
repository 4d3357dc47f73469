"""`gme demo`: a synthetic ad log, and a few nights on it."""
