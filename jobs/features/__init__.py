"""From attribute and context values to a model's codes."""
