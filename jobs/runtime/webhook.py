"""Delivering a notification to a URL. Airflow's own environment runs this too."""

import json
from base64 import b64encode
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from tenacity import RetryCallState, retry, retry_if_exception, stop_after_attempt

from gme_pipeline.schemas.settings import Notify

FORMAT_BY_DOMAIN = {
    "chat.googleapis.com": "google-chat",
    "webhook.office.com": "teams",
    "logic.azure.com": "teams",
    "api.powerplatform.com": "teams",
}
MOST_CHARACTERS = 4000  # chat tools refuse long messages
ATTEMPTS, LONGEST_PAUSE = 5, 30


def post(notify: Notify, record: dict[str, str]) -> None:
    url = urlsplit(notify.webhook or "")
    address = quote(url._replace(netloc=url.netloc.rpartition("@")[2]).geturl(), safe="%/:?=&#+!$,;'@()*[]")
    request = Request(address, json.dumps(payload(notify, record)).encode(), {"Content-Type": "application/json"})
    if url.username:
        login = unquote(f"{url.username}:{url.password or ''}")
        request.add_header("Authorization", f"Basic {b64encode(login.encode()).decode()}")
    _send(request)


def payload(notify: Notify, record: dict[str, str]) -> dict[str, Any]:
    host, text = f".{urlsplit(notify.webhook or '').hostname}", record["text"][:MOST_CHARACTERS]
    guessed = next((name for domain, name in FORMAT_BY_DOMAIN.items() if host.endswith(f".{domain}")), "plain")
    match notify.format or guessed:
        case "google-chat":  # refuses any key that it does not know
            return {"text": text}
        case "teams":  # posts only cards. The plain keys stay for other flows, which share its hosts.
            body = [{"type": "TextBlock", "text": text, "wrap": True}]
            card = {"type": "AdaptiveCard", "version": "1.2", "body": body}
            attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
            short = {"message": record["message"][:MOST_CHARACTERS], "text": text}
            return record | short | {"type": "message", "attachments": [attachment]}
    return record | {"text": text}


class _PostAgain(HTTPRedirectHandler):
    """By itself urllib follows a redirect with a GET, which drops the message and still succeeds."""

    def redirect_request(self, req: Request, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Request | None:
        moved = Request(newurl, req.data, dict(req.headers))
        if moved.host != req.host:
            moved.remove_header("Authorization")
        return moved if moved.type in ("https", req.type) else None


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, HTTPError):
        return error.code in (408, 429) or error.code >= 500
    return isinstance(error, OSError | HTTPException)


def _pause(state: RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    asked = error.headers.get("Retry-After", "") if isinstance(error, HTTPError) else ""
    return min(int(asked) if asked.isdecimal() else 2 ** (state.attempt_number - 1), LONGEST_PAUSE)


@retry(retry=retry_if_exception(_may_pass), wait=_pause, stop=stop_after_attempt(ATTEMPTS), reraise=True)
def _send(request: Request) -> None:
    fresh = Request(request.full_url, request.data, dict(request.headers))  # a used one counts its redirects
    build_opener(_PostAgain).open(fresh, timeout=30).close()
