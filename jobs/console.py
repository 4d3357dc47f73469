"""Messages for the person or log that watches a run."""

import sys


def say(message: str) -> None:
    from gme_pipeline.schemas.secrets import mask_secrets  # which loads pydantic, as `gme --help` must not

    print(mask_secrets(message), file=sys.stderr, flush=True)
