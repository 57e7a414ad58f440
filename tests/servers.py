"""An HTTP server that counts what it sends and can misbehave, and an S3 server, on loopback."""

import re
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, file = self.server, Path(self.translate_path(self.path))
        trouble = next(server.troubles, None)
        if trouble == "hang up":
            self.close_connection = True
            return None
        if isinstance(trouble, int) or not server.admits(self):
            return self.send_error(trouble or 403)
        if not file.is_file():
            return super().do_GET()
        size = file.stat().st_size
        asked = server.takes_ranges and re.fullmatch(
            r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")
        )
        start, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
        if asked and start >= size:
            return self.send_error(416)
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(end - start))
        self.send_header("ETag", f'"{file.stat().st_mtime_ns}"')
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.end_headers()
        if trouble == "half":
            end, self.close_connection = (start + end) // 2, True
        with file.open("rb") as stream, suppress(ConnectionError):
            stream.seek(start)
            while block := stream.read(min(1 << 20, end - stream.tell())):
                server.sent += len(block)
                self.wfile.write(block)
        return None

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    sent, takes_ranges, troubles = 0, True, iter(())

    def admits(self, request):
        return True

    def handle_error(self, request, address):
        pass


@contextmanager
def http_server(folder=None):
    """Without a folder, set its `answer`, which maps a request to status, body and headers."""
    handler = partial(Handler, directory=folder) if folder else ScriptedHandler
    with Server(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class ScriptedHandler(Handler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body, headers = self.server.answer(self)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.server.sent += len(body)
        self.wfile.write(body)

    def do_POST(self):
        self.do_GET()


def in_range(request, data, at_most=None):
    """The answer of a server that honours ranges, and sends `at_most` bytes at a time."""
    if "Range" not in request.headers:
        return 200, data, {}
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    body = data[first : last + 1][:at_most]
    return 206, body, {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(data)}"}


@contextmanager
def s3_server():
    """Gives the environment that leads to it, and to nothing else."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server._server.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
    finally:
        server.stop()
