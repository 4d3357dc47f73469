"""Notifications of failures, rejected models and sources that have gone quiet."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import one_line
from gme_pipeline.jobs.runtime.user_code import user_function
from gme_pipeline.jobs.runtime.webhook import post
from gme_pipeline.schemas.secrets import mask_secrets
from gme_pipeline.schemas.settings import Settings

Event = Literal["failed", "model_rejected", "source_quiet"]
# Chat tools share no way to escape text, so an invisible character breaks up what they would act on.
ZERO_WIDTH_SPACE = "\N{ZERO WIDTH SPACE}"
# That character is inserted after each match of this pattern.
BEFORE_A_BREAK = re.compile(
    r"""
    @                                 # a mention, or an e-mail address
    | \](?=[(:\[])                    # a Markdown link
    | &(?=\#?\w+;)                    # an HTML entity, which could spell any of the others
    | (?<!\b(?:s3|gs|az)):(?=//)      # a URL, unless it is a bucket's
    | (?<=\w)\.(?=[^\W\d_]{2})        # a bare domain, unless it is a data file's name
      (?!(?:csv|tsv|jsonl?|parquet|orc|avro|snappy|gz|zst|yml|txt)\b)
    """,
    re.VERBOSE,
)


def notify(settings: Settings, event: Event, ds: str, step: str, message: str) -> None:
    """Send the event to the configured webhook and function.

    A notifier that fails is reported, and stops neither the other one nor the night.
    """
    message = mask_secrets(message)
    record = {
        "event": event,
        "ds": ds,
        "step": step,
        "message": message,
        "text": f"gme night {ds}, step {step}, {event.replace('_', ' ')}: {_as_inert_text(message)}",
    }
    if settings.notify.webhook:
        with _warn_on_failure():
            post(settings.notify, record)
    if settings.notify.function:
        with _warn_on_failure():
            user_function("notify.function", settings.notify.function, settings.folder)(record)


@contextmanager
def _warn_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        say(f"  WARNING: a notification was not delivered: {one_line(error)}")


def _as_inert_text(message: str) -> str:
    """Return the message, altered so that no data that it quotes becomes a link or a mention in a chat tool."""
    # Slack and Google Chat read whatever stands in angle brackets as a command.
    without_commands = message.replace("<", "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}")
    return BEFORE_A_BREAK.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", without_commands)
