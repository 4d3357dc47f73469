"""Readers that turn the user's files, however they were saved, into typed columns."""
