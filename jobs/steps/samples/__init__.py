"""The `samples` step, which writes warm-up rows every night, and a model's input when one is due."""
