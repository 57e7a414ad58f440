"""Files and folders behind URLs, read by ranges through fsspec."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from trainvet.core.errors import (
    AccessError,
    ExternalError,
    MissingPackageError,
    NetworkError,
    NotFoundError,
    TrainvetError,
    UsageError,
)
from trainvet.core.storage import ByteSource, Memory
from trainvet.core.urls import is_web, without_secrets
from trainvet.sources.io.local import Spool, changed

Answer = TypeVar("Answer")

PAUSES = (0.2, 1.0, 4.0)  # seconds before each further try
_LEAST_FETCH, _MOST_AHEAD = 8 << 10, 8 << 20
_HEAD_KEPT = 16 << 10
_MOST_FETCHED_WHOLE = 256 << 10  # which takes less time than a second request
_SILENCE = 60  # seconds without a byte, after which a request has failed
_EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "hf": "hf",
    "http": "http",
    "https": "http",
}
_PASSING_STATUSES = (408, 425, 429)
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "created")


def filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    scheme = url.partition("://")[0].lower()
    try:
        options: dict[str, Any] = (
            {"use_listings_cache": False} if scheme in ("s3", "s3a", "gs", "gcs") else {}
        )
        if is_web(url):
            import aiohttp

            # By default a request may take five minutes in all, however well it is going.
            timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE)
            options = {
                "client_kwargs": {"timeout": timeout, "trust_env": True},
                "encoded": "%" in url,
            }
        found: tuple[Any, str] = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        extra = _EXTRAS.get(scheme)
        hint = f"Install trainvet with its `{extra}` extra." if extra else str(error)
        raise MissingPackageError(f"no driver for {scheme}:// is installed", hint, url) from None
    except ValueError as error:
        hint = "Write a URL such as s3://bucket/file.pt, gs://..., hf://... or https://..."
        raise UsageError(f"the URL is not understood: {error}", hint, url) from None
    except OSError as error:
        raise _explained(error, url) from None
    return found


def asking(url: str, request: Callable[[], Answer]) -> Answer:
    """Tries again after a failure that may pass."""
    pauses = list(PAUSES)
    while True:
        try:
            return request()
        except TrainvetError:
            raise
        except Exception as error:
            if not isinstance(failure := _explained(error, url), NetworkError) or not pauses:
                raise failure from None
        time.sleep(pauses.pop(0))


def _explained(error: BaseException, url: str) -> TrainvetError:
    """Never chained to its cause, whose text may hold the URL with its secrets."""
    causes = [error, *filter(None, [error.__cause__])]
    statuses = (
        getattr(c, "status", None) or getattr(getattr(c, "response", None), "status_code", None)
        for c in causes
    )
    status = next((found for found in statuses if isinstance(found, int)), 0)
    said = (
        f"status {status}"
        if status
        else " ".join(without_secrets(f"{type(error).__name__}: {error}").split())[:300].rstrip(".")
    )
    if (
        isinstance(error, PermissionError)
        or status in (401, 403)
        or "Credentials" in type(error).__name__
    ):
        hint = "Check your credentials, and that a signed link has not expired."
        return AccessError(f"the server refuses it ({said})", hint, url)
    if (isinstance(error, FileNotFoundError) and not status) or status in (404, 410):
        return NotFoundError("the server has no such object", "Check the URL.", url)
    if (400 <= status < 500 and status not in _PASSING_STATUSES) or isinstance(
        error, ValueError | NotImplementedError
    ):
        return ExternalError(f"the request failed ({said})", "Check the URL.", url)
    message = f"it could not be fetched in {len(PAUSES) + 1} tries ({said})"
    return NetworkError(message, "Check the connection, then try again.", url)


def version_of(info: dict[str, Any]) -> str:
    """Text that changes when the object does."""
    return f"{info.get('size')} {next((info[key] for key in _VERSION_KEYS if info.get(key)), '')}"


def details(url: str) -> dict[str, Any]:
    """As fsspec's `info`. For the web, `ranges` says whether the server honours them."""
    system, path = filesystem(url)
    if not is_web(url):
        return dict(asking(url, lambda: system.info(path)))
    from fsspec.asyn import sync

    # Not HEAD: a signed link is good for GET alone, and only a try shows whether ranges work.
    async def probe() -> dict[str, Any]:
        session = await system.set_session()
        headers = {"Range": "bytes=0-0", "Accept-Encoding": "identity"}
        async with session.get(system.encode_url(path), headers=headers) as answer:
            if answer.status == 416:
                return {"size": 0, "type": "file", "ranges": True}
            answer.raise_for_status()
            total = re.fullmatch(r"bytes 0-0/([0-9]+)", answer.headers.get("Content-Range", ""))
            version = answer.headers.get("ETag") or answer.headers.get("Last-Modified")
            size = int(total[1]) if total else answer.content_length
            return {"size": size, "type": "file", "etag": version, "ranges": bool(total)}

    return dict(asking(url, lambda: sync(system.loop, probe)))


class RemoteFile(ByteSource):
    """Each thread reads ahead, further for as long as it goes on in order."""

    def __init__(self, url: str, info: dict[str, Any] | None = None) -> None:
        info = info or details(url)
        self.path, self._url, self._info = without_secrets(url), url, info
        self._threads, self._start = threading.local(), b""
        self._copy: ByteSource | None = None
        if 0 < (info["size"] or 0) <= _MOST_FETCHED_WHOLE:
            system, path = filesystem(url)
            self._copy = Memory(asking(url, lambda: system.cat_file(path)))
        elif not info.get("ranges", True):
            self._copy = asking(url, lambda: Spool().add(self._blocks()))
        self.size = int(info["size"]) if self._copy is None else self._copy.size

    def __reduce__(self) -> tuple[Any, ...]:
        if self._copy is not None:
            raise TypeError("each worker would download all of it")
        return RemoteFile, (self._url, self._info)

    def _blocks(self) -> Iterator[bytes]:
        system, path = filesystem(self._url)
        with system.open(path, block_size=0, size=self._info["size"] or 1) as stream:
            while block := stream.read(1 << 20):
                yield block

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        if self._copy is not None:
            return self._copy.read_into(buffer, offset)
        while len(buffer):
            start, held = (
                (0, self._start) if offset < len(self._start) else self._window(offset, len(buffer))
            )
            part = memoryview(held)[offset - start :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)
        return None

    def _window(self, offset: int, wanted: int) -> tuple[int, bytes]:
        start, held = getattr(self._threads, "window", (0, b""))
        if start <= offset < start + len(held):
            return start, held
        ahead = min(2 * len(held), _MOST_AHEAD) if offset == start + len(held) else 0
        end = min(self.size, offset + max(wanted, ahead, _LEAST_FETCH))
        offset = max(0, min(offset, end - _LEAST_FETCH))  # a zip's index is read from the end back
        system, path = filesystem(self._url)

        def fetch() -> bytes:
            data: bytes = system.cat_file(path, start=offset, end=end)
            if len(data) != end - offset:
                self.check_unchanged()
                raise ConnectionError(f"{len(data):,} bytes came in place of {end - offset:,}")
            return data

        try:
            held = asking(self._url, fetch)
        except (
            TrainvetError
        ) as error:  # such as a link that expires, for which no tensor is to blame
            if isinstance(error, NotFoundError):
                raise changed(self._url) from None
            if error.is_fatal:
                raise
            raise NetworkError(error.message, error.hint, self._url) from None
        self._threads.window = offset, held
        self._start = held[:_HEAD_KEPT] if offset == 0 else self._start
        return offset, held

    def check_unchanged(self) -> None:
        if self._copy is None and version_of(details(self._url)) != version_of(self._info):
            raise changed(self._url)


def entries(url: str, *, is_deep: bool = False) -> dict[str, dict[str, Any]]:
    """By their names within the folder. On the web they are the links of its index page."""
    system, path = filesystem(url)
    found = asking(
        url,
        lambda: (
            list(system.find(path, detail=True).values())
            if is_deep
            else system.ls(path, detail=True)
        ),
    )
    folder = path.rstrip("/") + "/"
    named = {
        info["name"].rstrip("/").removeprefix(folder): info
        for info in found
        if info["name"].startswith(folder)
    }
    return {
        name: info
        for name, info in named.items()
        if name != folder[:-1] and "?" not in name and not name.startswith("../")
    }


def matches(pattern: str) -> dict[str, dict[str, Any]]:
    """The details of each URL that matches."""
    system, path = filesystem(pattern)
    fixed, own = (re.split(r"[*?[]", text)[0].rpartition("/")[0] + "/" for text in (pattern, path))
    found = asking(pattern, lambda: system.glob(path, detail=True))
    return {fixed + name.removeprefix(own): info for name, info in found.items()}
