"""The `ingest` step, which reads the user's files into typed daily partitions."""
