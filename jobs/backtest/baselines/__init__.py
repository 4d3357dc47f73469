"""What an ad team has without this pipeline. Each rival is as fresh as the pipeline is, and refitted nightly."""
