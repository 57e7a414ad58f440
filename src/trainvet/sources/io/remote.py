"""Files and folders behind URLs, read by ranges through fsspec."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from trainvet.core import errors
from trainvet.core.storage import ByteSource, Memory
from trainvet.core.urls import is_web, without_secrets
from trainvet.sources.io.local import Spool, changed_error

Response = TypeVar("Response")

RETRY_DELAYS = (0.2, 1.0, 4.0)  # seconds
_MIN_FETCH, _MAX_READ_AHEAD = 8 << 10, 8 << 20
_CACHED_HEAD_BYTES = 16 << 10
_MAX_FULL_DOWNLOAD = 256 << 10  # faster than a second request
_TIMEOUT = 60  # seconds without a byte, after which a request has failed
_EXTRAS = {"s3": ("s3", "s3a"), "gcs": ("gs", "gcs"), "hf": ("hf",), "http": ("http", "https")}
_RETRY_STATUSES = (408, 425, 429)
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "created")


def filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    scheme = url.partition("://")[0].lower()
    extra = next((name for name, schemes in _EXTRAS.items() if scheme in schemes), None)
    try:
        options: dict[str, Any] = {}
        if extra in ("s3", "gcs"):
            options["use_listings_cache"] = False
        if is_web(url):
            import aiohttp

            # By default a request may take five minutes in all, however well it is going.
            timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT, sock_read=_TIMEOUT)
            options["client_kwargs"] = {"timeout": timeout, "trust_env": True}
            options["encoded"] = "%" in url
        found: tuple[Any, str] = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        hint = f"Install trainvet with its `{extra}` extra." if extra else str(error)
        message = f"no driver for {scheme}:// is installed"
        raise errors.MissingPackageError(message, hint, url) from None
    except ValueError as error:
        hint = "Write a URL such as s3://bucket/file.pt, gs://..., hf://... or https://..."
        raise errors.UsageError(f"the URL is not understood: {error}", hint, url) from None
    except OSError as error:
        raise _request_error(error, url) from None
    return found


def _with_retries(url: str, request: Callable[[], Response]) -> Response:
    """Make a request, and retry it after a temporary failure."""
    delays = list(RETRY_DELAYS)
    while True:
        try:
            return request()
        except errors.TrainvetError:
            raise
        except Exception as error:
            failure = _request_error(error, url)
            if not isinstance(failure, errors.NetworkError) or not delays:
                raise failure from None
        time.sleep(delays.pop(0))


def _http_status(error: BaseException | None) -> int:
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else 0


def _request_error(error: BaseException, url: str) -> errors.TrainvetError:
    """Convert a driver's error. Never chain the two: its text may hold the URL's secrets."""
    status = _http_status(error) or _http_status(error.__cause__)
    text = " ".join(without_secrets(f"{type(error).__name__}: {error}").split())[:300].rstrip(".")
    detail = f"status {status}" if status else text
    lacks_access = isinstance(error, PermissionError) or "Credentials" in type(error).__name__
    if lacks_access or status in (401, 403):
        hint = "Check your credentials, and that a signed link has not expired."
        return errors.AccessError(f"the server refuses it ({detail})", hint, url)
    if (isinstance(error, FileNotFoundError) and not status) or status in (404, 410):
        return errors.NotFoundError("the server has no such object", "Check the URL.", url)
    is_permanent = 400 <= status < 500 and status not in _RETRY_STATUSES
    if is_permanent or isinstance(error, ValueError | NotImplementedError):
        return errors.ExternalError(f"the request failed ({detail})", "Check the URL.", url)
    message = f"it could not be fetched in {len(RETRY_DELAYS) + 1} tries ({detail})"
    return errors.NetworkError(message, "Check the connection, then try again.", url)


def version_of(info: dict[str, Any]) -> str:
    """Return a string that changes when the object does."""
    return f"{info.get('size')} {next((info[key] for key in _VERSION_KEYS if info.get(key)), '')}"


def details(url: str) -> dict[str, Any]:
    """Return fsspec's `info`. For HTTP, `ranges` says whether the server supports them."""
    fs, path = filesystem(url)
    if not is_web(url):
        return dict(_with_retries(url, lambda: fs.info(path)))
    from fsspec.asyn import sync

    # Not HEAD: a signed link allows only GET, and only a real request shows whether ranges work.
    async def probe() -> dict[str, Any]:
        session = await fs.set_session()
        headers = {"Range": "bytes=0-0", "Accept-Encoding": "identity"}
        async with session.get(fs.encode_url(path), headers=headers) as response:
            if response.status == 416:
                return {"size": 0, "type": "file", "ranges": True}
            response.raise_for_status()
            total = re.fullmatch(r"bytes 0-0/([0-9]+)", response.headers.get("Content-Range", ""))
            version = response.headers.get("ETag") or response.headers.get("Last-Modified")
            size = int(total[1]) if total else response.content_length
            return {"size": size, "type": "file", "etag": version, "ranges": bool(total)}

    return dict(_with_retries(url, lambda: sync(fs.loop, probe)))


class RemoteFile(ByteSource):
    """A file at a URL. Each thread's read-ahead grows as long as it reads in order."""

    def __init__(self, url: str, info: dict[str, Any] | None = None) -> None:
        info = info or details(url)
        self.path, self._url, self._info = without_secrets(url), url, info
        self._threads, self._head = threading.local(), b""
        self._copy: ByteSource | None = None
        if 0 < (info["size"] or 0) <= _MAX_FULL_DOWNLOAD:
            fs, path = filesystem(url)
            self._copy = Memory(_with_retries(url, lambda: fs.cat_file(path)))
        elif not info.get("ranges", True):
            self._copy = _with_retries(url, lambda: Spool().add(self._blocks()))
        self.size = int(info["size"]) if self._copy is None else self._copy.size

    def __reduce__(self) -> tuple[Any, ...]:
        if self._copy is not None:
            raise TypeError("each worker would download all of it")
        return RemoteFile, (self._url, self._info)

    def _blocks(self) -> Iterator[bytes]:
        fs, path = filesystem(self._url)
        with fs.open(path, block_size=0, size=self._info["size"] or 1) as stream:
            while block := stream.read(1 << 20):
                yield block

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        if self._copy is not None:
            return self._copy.read_into(buffer, offset)
        while len(buffer):
            start, data = self._window(offset, len(buffer))
            part = memoryview(data)[offset - start :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)
        return None

    def _window(self, offset: int, wanted: int) -> tuple[int, bytes]:
        if offset < len(self._head):
            return 0, self._head
        start, data = getattr(self._threads, "window", (0, b""))
        if start <= offset < start + len(data):
            return start, data
        ahead = min(2 * len(data), _MAX_READ_AHEAD) if offset == start + len(data) else 0
        end = min(self.size, offset + max(wanted, ahead, _MIN_FETCH))
        offset = max(0, min(offset, end - _MIN_FETCH))  # a zip's index is read from the end back
        fs, path = filesystem(self._url)

        def fetch() -> bytes:
            data: bytes = fs.cat_file(path, start=offset, end=end)
            if len(data) != end - offset:
                self.check_unchanged()
                raise ConnectionError(f"{len(data):,} bytes came instead of {end - offset:,}")
            return data

        try:
            data = _with_retries(self._url, fetch)
        except errors.NotFoundError:
            raise changed_error(self._url) from None
        except errors.TrainvetError as error:  # such as an expired link: no fault of a tensor
            if error.is_fatal:
                raise
            raise errors.NetworkError(error.message, error.hint, self._url) from None
        self._threads.window = offset, data
        self._head = data[:_CACHED_HEAD_BYTES] if offset == 0 else self._head
        return offset, data

    def check_unchanged(self) -> None:
        if self._copy is None and version_of(details(self._url)) != version_of(self._info):
            raise changed_error(self._url)


def entries(url: str, *, is_deep: bool = False) -> dict[str, dict[str, Any]]:
    """Return a folder's entries by name. For HTTP they are the links of its index page."""
    fs, path = filesystem(url)
    if is_deep:
        found = list(_with_retries(url, lambda: fs.find(path, detail=True)).values())
    else:
        found = _with_retries(url, lambda: fs.ls(path, detail=True))
    folder = path.rstrip("/") + "/"
    inside = [info for info in found if info["name"].startswith(folder)]
    named = {info["name"].rstrip("/").removeprefix(folder): info for info in inside}
    named.pop(folder[:-1], None)  # the folder itself
    named = {n: info for n, info in named.items() if "?" not in n and not n.startswith("../")}
    if is_web(url):
        from urllib.parse import unquote

        return {unquote(name).removeprefix("./"): info for name, info in named.items()}
    return named


def matches(pattern: str) -> dict[str, dict[str, Any]]:
    """Return the details of each URL that matches a glob."""
    fs, path = filesystem(pattern)
    url_prefix, fs_prefix = (re.split(r"[*?[]", p)[0].rpartition("/")[0] for p in (pattern, path))
    found = _with_retries(pattern, lambda: fs.glob(path, detail=True))
    return {f"{url_prefix}/{n.removeprefix(fs_prefix + '/')}": info for n, info in found.items()}
