"""Telling URLs from paths, and keeping their credentials out of all that is shown or stored."""

from __future__ import annotations

import re

REQUESTS_AT_ONCE = 8
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")  # one letter would be a drive
# A password may hold a slash; a port and a path with an @ in it are no password.
_USER = re.compile(r"(?<=://)[^/\s?]*(?::(?![0-9]+/)[^\s@]*)?@(?=[^/@\s]*(?:[/\s?]|\Z))")
_QUERY = re.compile(r"(\bhttps?://[^\s?]*)\?[^\s'\"]*")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def without_secrets(text: str) -> str:
    """Each URL in the text without its user and password, or the query that signs it."""
    return _QUERY.sub(r"\1", _USER.sub("", text)) if "://" in text else text
