"""The feature store: the Delta table of published vectors, and Feast on top of it."""
