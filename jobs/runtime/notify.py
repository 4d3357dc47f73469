"""Telling people of failures, rejected models and sources that have gone quiet."""

from typing import Literal

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import one_line
from gme_pipeline.jobs.runtime.user_code import user_function
from gme_pipeline.jobs.runtime.webhook import post
from gme_pipeline.schemas.secrets import masked
from gme_pipeline.schemas.settings import Settings

Event = Literal["failed", "model_rejected", "source_quiet"]


def notify(settings: Settings, event: Event, ds: str, step: str, message: str) -> None:
    """A notifier that fails is reported, and stops neither the other one nor the night."""
    message = masked(message)
    record = {
        "event": event,
        "ds": ds,
        "step": step,
        "message": message,
        "text": f"gme night {ds}, step {step}, {event.replace('_', ' ')}: {message}",
    }

    def deliver(_: str) -> None:
        post(settings.notify, record)

    def call(name: str) -> None:
        user_function("notify.function", name, settings.folder)(record)

    for send, target in ((deliver, settings.notify.webhook), (call, settings.notify.function)):
        try:
            if target:
                send(target)
        except Exception as error:
            say(f"  WARNING: a notification was not delivered: {one_line(error)}")
