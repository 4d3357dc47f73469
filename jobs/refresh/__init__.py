"""The refresh: what has come since the last one moves the ads of `current`. It changes nothing that a night stores."""
