"""`gme forget`: erase users from the warehouse."""
