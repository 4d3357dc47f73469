"""What an ad team has without this pipeline. Each baseline is as fresh as the pipeline, and refitted nightly."""
