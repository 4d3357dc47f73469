"""Delivery of a notification to a URL. Airflow's own environment runs this module too."""

import json
from base64 import b64encode
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from tenacity import RetryCallState, retry, retry_if_exception, stop_after_attempt

from gme_pipeline.schemas.sections import Notify

FORMAT_BY_DOMAIN = {
    "chat.googleapis.com": "google-chat",
    "webhook.office.com": "teams",
    "logic.azure.com": "teams",
    "api.powerplatform.com": "teams",
}
MOST_CHARACTERS = 4000  # chat tools refuse long messages
ATTEMPTS = 5
LONGEST_PAUSE = 30  # seconds


def post(notify: Notify, record: dict[str, str]) -> None:
    """Post the record to the webhook, with retries. A login in the URL is sent as basic authentication."""
    url = urlsplit(notify.webhook or "")
    without_login = url._replace(netloc=url.netloc.rpartition("@")[2])
    # This escapes spaces and non-ASCII characters, and leaves the URL's delimiters and earlier escapes alone.
    address = quote(without_login.geturl(), safe="%/:?=&#+!$,;'@()*[]")
    request = Request(address, json.dumps(payload(notify, record)).encode(), {"Content-Type": "application/json"})
    if url.username:
        login = unquote(f"{url.username}:{url.password or ''}")
        request.add_header("Authorization", f"Basic {b64encode(login.encode()).decode()}")
    _send(request)


def payload(notify: Notify, record: dict[str, str]) -> dict[str, Any]:
    """Return the request's body in the configured format, or else in the one that the webhook's host suggests."""
    host = f".{urlsplit(notify.webhook or '').hostname}"  # with the dot, a domain matches itself and its subdomains
    text = record["text"][:MOST_CHARACTERS]
    guessed = next((name for domain, name in FORMAT_BY_DOMAIN.items() if host.endswith(f".{domain}")), "plain")
    match notify.format or guessed:
        case "google-chat":  # refuses any key that it does not know
            return {"text": text}
        case "teams":  # shows only cards. The plain keys stay, since other Power Automate flows share its hosts.
            body = [{"type": "TextBlock", "text": text, "wrap": True}]
            card = {"type": "AdaptiveCard", "version": "1.2", "body": body}
            attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
            truncated = {"message": record["message"][:MOST_CHARACTERS], "text": text}
            return record | truncated | {"type": "message", "attachments": [attachment]}
    return record | {"text": text}


class _RepostOnRedirect(HTTPRedirectHandler):
    """A redirect handler that repeats the POST. urllib's own sends a GET, which drops the message and succeeds."""

    def redirect_request(self, req: Request, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Request | None:
        redirected = Request(newurl, req.data, dict(req.headers))
        if redirected.host != req.host:
            redirected.remove_header("Authorization")
        return redirected if redirected.type in ("https", req.type) else None  # never from HTTPS down to HTTP


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, HTTPError):
        return error.code in (408, 429) or error.code >= 500  # a timeout, a rate limit, or the server's fault
    return isinstance(error, OSError | HTTPException)


def _retry_delay(state: RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    retry_after = error.headers.get("Retry-After", "") if isinstance(error, HTTPError) else ""
    seconds = int(retry_after) if retry_after.isdecimal() else 2 ** (state.attempt_number - 1)
    return min(seconds, LONGEST_PAUSE)


@retry(retry=retry_if_exception(_is_transient), wait=_retry_delay, stop=stop_after_attempt(ATTEMPTS), reraise=True)
def _send(request: Request) -> None:
    # Each attempt gets a copy, since urllib counts redirects on the request and would take retries for a loop.
    fresh = Request(request.full_url, request.data, dict(request.headers))
    build_opener(_RepostOnRedirect).open(fresh, timeout=30).close()
