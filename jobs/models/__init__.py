"""Which model a night uses, and how tables become its tensors."""
