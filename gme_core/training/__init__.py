"""Trains a `Model` on `TrainingData`. Start with `stages`, which runs the stages that the other modules hold."""
