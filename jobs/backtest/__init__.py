"""Measuring the method on past data."""
