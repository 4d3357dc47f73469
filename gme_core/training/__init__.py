"""From `TrainingData` to a `Model`. `stages` tells the story; each other module is one stage."""
