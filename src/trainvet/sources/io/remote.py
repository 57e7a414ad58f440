"""Files behind URLs, read by ranges."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from trainvet.core import errors
from trainvet.core.storage import ByteSource, Memory, Window
from trainvet.core.urls import is_web, without_secrets
from trainvet.sources.io import web
from trainvet.sources.io.drivers import filesystem
from trainvet.sources.io.local import Spool, changed_error
from trainvet.sources.io.read_ahead import Range, range_at
from trainvet.sources.io.retries import with_retries

_CACHED_HEAD_BYTES = 16 << 10
_MAX_FULL_DOWNLOAD = 256 << 10  # faster than a second request
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "created")


def version_of(info: dict[str, Any]) -> str:
    """Return a string that changes when the object does."""
    return f"{info.get('size')} {next((info[key] for key in _VERSION_KEYS if info.get(key)), '')}"


def details(url: str) -> dict[str, Any]:
    """Return fsspec's `info`. For HTTP, `ranges` says whether the server supports them."""
    if is_web(url):
        return with_retries(url, partial(web.details, url))
    fs, path = filesystem(url)
    return dict(with_retries(url, partial(fs.info, path)))


class RemoteFile(ByteSource):
    """A file at a URL. A small one, or one from a server that ignores ranges, is fetched whole."""

    def __init__(self, url: str, info: dict[str, Any] | None = None) -> None:
        info = info or details(url)
        if info["type"] == "directory":
            raise errors.FolderError("it is a folder", "End its URL with a slash.", url)
        self.path, self._url, self._info = without_secrets(url), url, info
        self._key, self._head = object(), b""  # a key, so that old ranges keep no file alive
        self._copy: ByteSource | None = None
        self._copying = threading.Lock()
        if 0 < (info["size"] or 0) <= _MAX_FULL_DOWNLOAD or not info.get("ranges", True):
            self._copy = with_retries(url, self._download)
        self.size = int(info["size"]) if self._copy is None else self._copy.size

    def __reduce__(self) -> tuple[Any, ...]:
        if self._copy is not None:
            raise TypeError("each worker would download all of it")
        return RemoteFile, (self._url, self._info)

    def _download(self) -> ByteSource:
        if not is_web(self._url):
            fs, path = filesystem(self._url)
            return Memory(fs.cat_file(path))
        blocks, size = web.blocks(self._url), self._info["size"]
        is_small = size is not None and size <= _MAX_FULL_DOWNLOAD
        copy = Memory(b"".join(blocks)) if is_small else Spool().add(blocks)
        if size not in (None, copy.size):
            self.check_unchanged()
            raise ConnectionError(f"{copy.size:,} bytes came instead of {size:,}")
        return copy

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        if self._copy is not None:
            return self._copy.read_into(buffer, offset)
        while len(buffer):
            _, start, data = self._range_at(offset, len(buffer))
            part = memoryview(data)[offset - start :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)
        return None

    def local_copy(self, offset: int, size: int) -> ByteSource:
        if self._copy is not None:
            return Window(self._copy, offset, size)
        return Spool().copy(Window(self, offset, size))

    def _range_at(self, offset: int, wanted: int) -> Range:
        if offset < len(self._head):
            return Range(self._key, 0, self._head)
        return range_at(self._key, self.size, offset, wanted, self._fetch)

    def _fetch(self, start: int, end: int) -> bytes:
        parts, position = [], start
        with self._blaming_no_tensor():
            while position < end:
                parts.append(with_retries(self._url, partial(self._request, position, end)))
                position += len(parts[-1])
        data = b"".join(parts)
        self._head = data[:_CACHED_HEAD_BYTES] if start == 0 else self._head
        return data

    def _request(self, start: int, end: int) -> bytes:
        """Return a range, or its first part: a server may send less than it is asked for."""
        if is_web(self._url):
            data = None if self._copy else web.read_range(self._url, start, end, self.size)
        else:
            fs, path = filesystem(self._url)
            # Its driver reads through a buffered file, which would fetch 5 MB more each time.
            options = {"cache_type": "none"} if fs.protocol == "hf" else {}
            data = fs.cat_file(path, start=start, end=end, **options)
        if data is None:
            return bytes(self._whole_file().read(start, end - start))
        if not 0 < len(data) <= end - start:
            self.check_unchanged()
            raise ConnectionError(f"{len(data):,} bytes came instead of {end - start:,}")
        return data

    def _whole_file(self) -> ByteSource:
        """Download the file once its server stops honouring ranges, as a cache may on a miss."""
        with self._copying:
            if self._copy is None:
                self.check_unchanged()
                self._copy = self._download()
            return self._copy

    def check_unchanged(self) -> None:
        with self._blaming_no_tensor():
            if self._copy is None and version_of(details(self._url)) != version_of(self._info):
                raise changed_error(self._url)

    @contextmanager
    def _blaming_no_tensor(self) -> Iterator[None]:
        """Make any failure after the file was opened fatal, such as that of an expired link."""
        try:
            yield
        except errors.NotFoundError:
            raise changed_error(self._url) from None
        except errors.TrainvetError as error:
            if error.is_fatal:
                raise
            raise errors.NetworkError(error.message, error.hint, self._url) from None
