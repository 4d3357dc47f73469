"""Stored models: which one a night uses, and how tables become its tensors."""
