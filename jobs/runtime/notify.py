"""Telling people of failures and rejected models."""

import json
from typing import Literal
from urllib.request import Request, urlopen

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import one_line
from gme_pipeline.jobs.runtime.user_code import user_function
from gme_pipeline.schemas.settings import Settings


def notify(settings: Settings, event: Literal["failed", "model_rejected"], ds: str, step: str, message: str) -> None:
    """A notifier that fails is reported, and stops neither the other one nor the night."""
    record = {
        "event": event,
        "ds": ds,
        "step": step,
        "message": message,
        "text": f"gme night {ds}, step {step}, {event.replace('_', ' ')}: {message}",
    }

    def post(url: str) -> None:
        urlopen(Request(url, json.dumps(record).encode(), {"Content-Type": "application/json"}), timeout=30).close()

    def call(name: str) -> None:
        user_function("notify.function", name, settings.folder)(record)

    for send, target in ((post, settings.notify.webhook), (call, settings.notify.function)):
        try:
            if target:
                send(target)
        except Exception as error:
            say(f"  WARNING: a notification was not delivered: {one_line(error)}")
