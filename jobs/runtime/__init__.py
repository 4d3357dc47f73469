"""What every step runs within: the step list, the runner, a night, a draft, notification and Spark."""
