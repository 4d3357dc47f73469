"""The `graph` step: each ad's nearest old ads by shared attribute values."""
