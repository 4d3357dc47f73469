"""Messages for the person or log that watches a run."""

import sys


def say(message: str) -> None:
    """Print the message to stderr, with any secrets masked."""
    from gme_pipeline.schemas.secrets import mask_secrets  # it loads pydantic, which `gme --help` must not

    print(mask_secrets(message), file=sys.stderr, flush=True)
