"""The `samples` step: warm-up rows every night, and a model's input when one is due."""
