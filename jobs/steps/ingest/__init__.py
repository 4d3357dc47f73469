"""The `ingest` step: the user's files into typed daily partitions."""
