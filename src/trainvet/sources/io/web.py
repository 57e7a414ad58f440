"""Single HTTP requests. fsspec's own calls hide the status and the range that really came."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainvet.core import errors
from trainvet.core.limits import HEADER
from trainvet.sources.io.drivers import filesystem

_BLOCK = 1 << 20


class _Response:
    def __init__(self, loop: Any, response: Any) -> None:
        self._loop, self._response = loop, response
        self.status, self.headers, self.url = response.status, response.headers, response.url
        # Some stores send an object gzipped whatever is asked. Sizes and ranges are then of that.
        self.is_encoded = self.headers.get("Content-Encoding", "").lower() not in ("", "identity")
        sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", self.headers.get("Content-Range", ""))
        self.start, self.total = None, None
        if sent and not self.is_encoded:
            self.start, self.total = int(sent[1]), int(sent[2])
        elif self.status == 200 and not self.is_encoded:
            self.total = response.content_length

    def read(self, size: int) -> bytes:
        """Return `size` bytes, or fewer at the end of the body."""
        import asyncio

        from fsspec.asyn import sync

        async def read() -> bytes:
            try:
                return bytes(await self._response.content.readexactly(size))
            except asyncio.IncompleteReadError as end:
                return end.partial

        return bytes(sync(self._loop, read))


@contextmanager
def _get(url: str, byte_range: str = "") -> Iterator[_Response]:
    fs, _ = filesystem(url)
    from fsspec.asyn import sync

    # A server that compresses its answer ignores the range.
    headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
    headers |= {"Range": f"bytes={byte_range}"} if byte_range else {}

    async def get() -> Any:
        session = await fs.set_session()
        response = await session.get(_encoded(url), **fs.kwargs | {"headers": headers})
        if response.status != 416:  # the range is past the end
            response.raise_for_status()
        return response

    response = sync(fs.loop, get)
    try:
        yield _Response(fs.loop, response)
    finally:
        fs.loop.call_soon_threadsafe(response.release)


def _encoded(url: str) -> Any:
    """Escape what has to be, and leave the escapes that are there, as a signature needs."""
    from urllib.parse import quote

    from yarl import URL

    if "%" not in url:
        return URL(url)
    unescaped = r"[^!-~]|%(?![0-9A-Fa-f]{2})"
    return URL(re.sub(unescaped, lambda found: quote(found[0]), url), encoded=True)


def details(url: str) -> dict[str, Any]:
    """Return what fsspec's `info` would, and in `ranges` whether the server honours them."""
    # Not HEAD: a signed link allows only GET, and only a real request shows whether ranges work.
    with _get(url, "0-0") as response:
        if response.status == 416:
            return {"size": 0, "type": "file", "ranges": True}
        if response.url.path == _encoded(url).path + "/":
            return {"size": 0, "type": "directory"}
        version = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        etag, has_ranges = version.removeprefix("W/"), response.start == 0
        return {"size": response.total, "type": "file", "etag": etag, "ranges": has_ranges}


def read_range(url: str, start: int, end: int, size: int) -> bytes | None:
    """Return the range of a file of `size` bytes, or its first part. None if it is not honoured."""
    with _get(url, f"{start}-{end - 1}") as response:
        is_honoured = (response.start, response.total) == (start, size)
        return response.read(end - start) if is_honoured else None


def blocks(url: str) -> Iterator[bytes]:
    """Yield the whole file."""
    import aiohttp

    try:
        with _get(url) as response:
            while block := response.read(_BLOCK):
                yield block
    except OSError as error:  # which whoever stores the blocks would blame on the disk
        raise aiohttp.ClientError(str(error) or type(error).__name__) from None


def links(folder: str) -> dict[str, bool]:
    """Return whether each entry that a folder's index page links to is a folder, by name."""
    from urllib.parse import unquote, urljoin, urlsplit

    with _get(folder) as response:
        if "html" not in response.headers.get("Content-Type", "html").lower():
            hint = "Name its files, or use the bucket's own URL, such as s3://..."
            raise errors.FolderError("the server has no index page for this folder", hint, folder)
        page = response.read(HEADER.value + 1)
    HEADER.check(len(page))
    # A folder may have moved. A redirect to anything else, such as a login page, says nothing.
    base = response.url if response.url.path.endswith("/") else _encoded(folder)
    inside = unquote(base.raw_path, errors="surrogateescape")
    found: dict[str, bool] = {}
    for link in _hrefs(page.decode(errors="replace")):
        try:
            target = urlsplit(urljoin(str(base), link))
        except ValueError:
            continue
        path = unquote(target.path, errors="surrogateescape")
        name = path.removeprefix(inside).rstrip("/")
        is_inside = target.hostname == base.raw_host and path.startswith(inside)
        if is_inside and not {"", ".", ".."} & set(name.split("/")):
            found[name] = found.get(name) or path.endswith("/")
    return found


def _hrefs(page: str) -> list[str]:
    from html.parser import HTMLParser

    found: list[str] = []

    class Parser(HTMLParser):
        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            if tag == "a" and (href := dict(attrs).get("href")):
                found.append(href.strip())

    Parser().feed(page)
    return found
