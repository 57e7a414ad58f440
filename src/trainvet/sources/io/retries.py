"""Saying what a failed request means, and repeating it if the failure may pass."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from trainvet.core import errors
from trainvet.core.notices import notify
from trainvet.core.urls import without_secrets

Response = TypeVar("Response")

RETRY_DELAYS = (0.2, 1.0, 4.0)  # seconds
_MAX_SILENT_WAIT, _MAX_WAIT = 5, 120  # seconds, when a server sends Retry-After
_RETRY_STATUSES = (408, 425, 429)
_REFUSAL_STATUSES = (401, 403, 407, 451)


def with_retries(url: str, request: Callable[[], Response]) -> Response:
    """Make a request, and retry it after a temporary failure."""
    delays = list(RETRY_DELAYS)
    while True:
        try:
            return request()
        except errors.TrainvetError:
            raise
        except Exception as error:
            failure = errors.shortage(error, url) or request_error(error, url)
            wait = _retry_after(error)
        if not isinstance(failure, errors.NetworkError) or not delays:
            raise failure
        if wait > _MAX_WAIT:
            message = f"the server is busy, and asks for a wait of {wait:,.0f} s"
            raise errors.NetworkError(message, "Try again then.", url)
        if wait > _MAX_SILENT_WAIT:
            notify(f"{url}: the server is busy; waiting {wait:.0f} s, as it asks")
        time.sleep(max(wait, delays.pop(0)))


def request_error(error: BaseException, url: str) -> errors.TrainvetError:
    """Convert a driver's error. Never chain the two: its text may hold the URL's secrets."""
    status = _status(error) or _status(error.__cause__)
    text = " ".join(without_secrets(f"{type(error).__name__}: {error}").split())[:300].rstrip(".:")
    detail = f"status {status}" if status else text
    if status in _REFUSAL_STATUSES or _lacks_access(error):
        hint = (
            "Check your credentials, and that a signed link is for this file and has not expired."
        )
        return errors.AccessError(f"the server refuses it ({detail})", hint, url)
    if (isinstance(error, FileNotFoundError) and not status) or status in (404, 410):
        return errors.NotFoundError("the server has no such object", "Check the URL.", url)
    is_permanent = 400 <= status < 500 and status not in _RETRY_STATUSES
    if is_permanent or isinstance(error, ValueError | NotImplementedError):
        return errors.ExternalError(f"the request failed ({detail})", "Check the URL.", url)
    message = f"it could not be fetched in {len(RETRY_DELAYS) + 1} tries ({detail})"
    return errors.NetworkError(message, "Check the connection, then try again.", url)


def _lacks_access(error: BaseException) -> bool:
    name = type(error).__name__
    # gcsfs gives no status with a 403, and google-auth raises RefreshError for an expired login.
    is_google = name == "RefreshError" or (name == "OSError" and str(error).startswith("Forbidden"))
    return is_google or isinstance(error, PermissionError) or "Credentials" in name


def _status(error: BaseException | None) -> int:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    elif type(error).__name__ == "HttpError":  # gcsfs
        status = getattr(error, "code", None)
    else:  # aiohttp, or huggingface_hub
        status = getattr(error, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) and 300 <= status < 600 else 0


def _retry_after(error: BaseException) -> float:
    """Return the seconds that the server asks to wait. It gives them as a number or a date."""
    from email.utils import mktime_tz, parsedate_tz

    headers: Any = getattr(getattr(error, "response", error), "headers", None) or {}
    text = headers.get("Retry-After", "").strip()
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    # A date is by the server's clock, which need not agree with this one.
    until, now = parsedate_tz(text), parsedate_tz(headers.get("Date", ""))
    try:
        return mktime_tz(until) - (mktime_tz(now) if now else time.time()) if until else 0
    except (ValueError, OverflowError):
        return 0
