"""The features: turning attribute and context values into a model's codes."""
