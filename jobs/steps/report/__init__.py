"""The `report` step, which measures the live metrics and writes the night's page."""
