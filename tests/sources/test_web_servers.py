"""What servers and drivers do besides answering as asked."""

import gzip
import json
import time
from email.utils import formatdate
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
from huggingface_hub import HfFileSystem
from safetensors.numpy import save
from servers import http_server, in_range

import trainvet
from trainvet import TrainvetError
from trainvet.sources.io import remote, retries
from trainvet.sources.io.locations import is_folder, list_files, list_folder

DATA = save({"x": np.arange(100_001.0)})  # too large to be fetched whole


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=seconds.append, time=time.time))
    return seconds


@pytest.fixture
def server(monkeypatch, waits):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http_server() as started:
        yield started


def assert_is_read(url):
    result = trainvet.show(url)
    assert not result.findings and result.tensors[0].stats.mean == 50_000


def error_of(url):
    with pytest.raises(TrainvetError) as caught:
        trainvet.show(url)
    return caught.value


def gzips_if_allowed(request):
    if "gzip" in request.headers["Accept-Encoding"]:
        return 200, gzip.compress(DATA, 1), {"Content-Encoding": "gzip"}
    return in_range(request, DATA)


def stores_it_gzipped(request):
    status, body, headers = in_range(request, gzip.compress(DATA, 1, mtime=0))
    return status, body, headers | {"Content-Encoding": "gzip"}


def caps_ranges(request):
    return in_range(request, DATA, at_most=70_000)


def honours_only_the_first_ranges(request):
    return in_range(request, DATA) if request.server.sent < 1000 else (200, DATA, {})


def gives_no_total(request):
    status, body, headers = in_range(request, DATA)
    return status, body, {name: text.partition("/")[0] + "/*" for name, text in headers.items()}


def redirects_to_a_signed_link(request):
    if request.path == "/a.safetensors":
        return 302, b"", {"Location": "/cdn?name=%27a%27&sig=a%2Fb%7E"}
    is_intact = request.path == "/cdn?name=%27a%27&sig=a%2Fb%7E"
    return in_range(request, DATA) if is_intact else (403, b"", {})


@pytest.mark.parametrize(
    "answer",
    [
        gzips_if_allowed,
        stores_it_gzipped,
        caps_ranges,
        honours_only_the_first_ranges,
        gives_no_total,
        redirects_to_a_signed_link,
    ],
)
def test_the_file_is_read_and_sent_once(server, answer):
    server.answer = answer
    assert_is_read(f"{server.url}/a.safetensors")
    whole_copies = 4 if answer is honours_only_the_first_ranges else 1  # most are not read
    assert server.sent < 1.1 * whole_copies * len(DATA)


def test_a_login_page_midway_is_not_taken_for_the_file(server):
    page = 200, b"<html>Log in</html>", {}
    server.answer = lambda request: in_range(request, DATA) if server.sent < 1000 else page
    assert error_of(f"{server.url}/a.safetensors").code == "changed"


def test_reads_out_of_order_fetch_each_byte_about_once(server):
    server.answer = lambda request: in_range(request, DATA)
    file = remote.RemoteFile(f"{server.url}/a.safetensors")
    for step in range(0, 400_000, 1000):
        for offset in (step, 400_000 + step):
            assert file.read(offset, 1000) == DATA[offset : offset + 1000]
    assert server.sent < 1.1 * len(DATA)


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_is_waited_for_and_announced(server, waits, caplog, is_date):
    def answer(request):
        wait = formatdate(time.time() + 30, usegmt=True) if is_date else 30
        return in_range(request, DATA) if waits else (429, b"", {"Retry-After": wait})

    server.answer = answer
    assert_is_read(f"{server.url}/a.safetensors?sig=SECRET")
    assert waits == [pytest.approx(30, abs=2)]
    assert "the server is busy" in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize(("wait", "expected"), [(86400, []), ("soon", list(retries.RETRY_DELAYS))])
def test_retry_after_that_cannot_be_followed(server, waits, wait, expected):
    server.answer = lambda request: (503, b"", {"Retry-After": wait})
    assert (error_of(f"{server.url}/a.pt").code, waits) == ("network", expected)


def test_the_hub_sends_little_for_an_index(server, monkeypatch, tmp_path):
    def answer(request):
        if "/resolve/" in request.path:
            return in_range(request, DATA)
        files = [{"type": "file", "path": "a.safetensors", "size": len(DATA), "oid": "1"}]
        is_listing = "/tree/" in request.path or "paths-info" in request.path
        return 200, json.dumps(files if is_listing else {"id": "o/r", "sha": "1"}).encode(), {}

    server.answer = answer
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    hub = HfFileSystem(endpoint=server.url, token=False)
    monkeypatch.setattr(remote, "filesystem", lambda url: (hub, url.removeprefix("hf://")))
    assert trainvet.show("hf://o/r/a.safetensors", stats=False).tensors[0].shape == (100_001,)
    assert server.sent < len(DATA) / 20
    assert_is_read("hf://o/r/a.safetensors")


class HttpError(Exception):
    """As gcsfs has it."""

    def __init__(self, code):
        self.code = code


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (HttpError(401), "permission"),
        (OSError("Forbidden: b/o\nno storage.objects.get access"), "permission"),
        (HttpError(503), "network"),
        (OSError("Connection reset"), "network"),
    ],
)
def test_a_refusal_is_told_from_an_outage(error, code):
    assert retries.request_error(error, "gs://bucket/a.pt").code == code


@pytest.fixture
def site(server):
    """Index pages with each way to write a link, behind a token."""
    links = ["./a%20b.pt", "/run/c&amp;d.pt", f"{server.url}/run/sub/", "locked/", ".hidden"]
    others = ["../", "?C=N;O=D", "#top", "/", "mailto:me@localhost", "%2E%2E/x.pt", "//[broken"]
    pages = {"/run/": [*links, *others, "sub/?layout=grid"], "/run/sub/": ["e%3D1.pt", "../"]}

    def answer(request):
        url = urlsplit(request.path)
        if url.query != "sig=a%2Fb" or "locked" in url.path:
            return 403, b"", {}
        if f"{url.path}/" in pages:
            return 301, b"", {"Location": f"{url.path}/?{url.query}"}
        if url.path not in pages:
            return in_range(request, DATA)
        page = "".join(f'<a class="x" href="{link}">x</a>' for link in pages[url.path])
        return 200, page.encode(), {"Content-Type": "text/html"}

    server.answer = answer
    return lambda path: f"{server.url}/{path}?sig=a%2Fb"


@pytest.mark.parametrize("folder", ["run/", "run"])
def test_an_index_page_is_listed_with_its_token(site, folder):
    assert is_folder(site(folder)) and not is_folder(site("run/file"))
    names = {".hidden": False, "a b.pt": False, "c&d.pt": False, "locked": True, "sub": True}
    assert list_folder(site(folder)) == names
    sizes = dict.fromkeys(["run/a%20b.pt", "run/c%26d.pt", "run/sub/e=1.pt"], len(DATA))
    sizes["run/locked/"] = 0  # to be reported when it is opened
    found = {file.path: file.size for file in list_files(site(folder))}
    assert found == {site(path): size for path, size in sizes.items()}


@pytest.mark.parametrize(
    ("pattern", "match"),
    [
        ("run/a *", "run/a%20b.pt"),
        ("run/s*/*.pt", "run/sub/e=1.pt"),
        ("run/sub/**/e*", "run/sub/e=1.pt"),
    ],
)
def test_a_glob_on_the_web(site, pattern, match):
    assert [file.path for file in list_files(site(pattern))] == [site(match)]


def test_a_folder_without_an_index_page(server):
    server.answer = lambda request: (200, b"", {"Content-Type": "application/x-directory"})
    assert "no index page" in error_of(f"{server.url}/run/").message
