"""What clicks say of ads between nights: a Gaussian belief in each one's level, shared with its siblings."""
