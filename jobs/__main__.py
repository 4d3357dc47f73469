"""The entry point of `python -m gme_pipeline.jobs`, and the application that `spark-submit` runs."""

from gme_pipeline.jobs.cli.app import main

main()
