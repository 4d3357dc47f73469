"""Messages for the person or log that watches a run."""

import sys


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
