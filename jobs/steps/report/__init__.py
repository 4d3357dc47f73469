"""The `report` step: live metrics, and the night's page."""
