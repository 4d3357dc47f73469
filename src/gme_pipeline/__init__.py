"""The pipeline's one import name. In the repository, its packages are links to the top-level folders."""
