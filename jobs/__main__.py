"""`python -m jobs`, and the application that `spark-submit` runs."""

from jobs.cli import main

main()
