"""Where the pipeline's files are, and how they change without anyone seeing half of a change."""
