"""HTTP servers on loopback that note what they are asked, and misbehave on demand."""

import hashlib
import http.client
import re
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    #: Hang up after this many bytes of the body, once `hold` is set if there is one.
    cut: int | None = None
    hold: threading.Event | None = None


@dataclass
class Request:
    method: str
    target: str
    headers: http.client.HTTPMessage
    sent: int = 0
    body: bytes = b""

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def start(self):
        """The first byte asked for, or None if there is no range."""
        span = re.match(r"bytes=(\d+)", self.headers.get("Range", ""))
        return int(span[1]) if span else None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        owner, request = self.server.owner, Request(self.command, self.path, self.headers)
        request.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = owner.answer(request)
        reply = owner.meddle(request, reply) or reply
        body = b"" if self.command == "HEAD" else reply.body[: reply.cut]
        request.sent = len(body)
        owner.log.append(request)
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
        if reply.hold is not None:
            reply.hold.wait(120)
        self.close_connection = reply.cut is not None

    do_HEAD = do_POST = do_GET

    def handle(self):
        with suppress(ConnectionError):  # A client may hang up on a body that it does not want.
            super().handle()

    def log_message(self, *args):
        pass


class Server:
    """Replies with `answer(request)`. A test sets `meddle(request, reply)` to change a reply."""

    def __init__(self, answer):
        self.answer = answer
        self.meddle = lambda request, reply: None
        self.log = []
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._http.request_queue_size = 64
        self._http.server_bind()
        self._http.server_activate()
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def sent(self, suffix):
        return sum(request.sent for request in self.log if request.path.endswith(suffix))


def file_reply(request, data, ranges=True):
    headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
    span = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if not (span and ranges):
        return Reply(200, data, headers)
    start, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
    if start >= len(data):
        return Reply(416)
    headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
    return Reply(206, data[start : last + 1], headers)


def forwarding(port):
    """The answers of the server at another port of loopback."""

    def answer(request):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        try:
            connection.request(request.method, request.target, headers=dict(request.headers))
            response = connection.getresponse()
            own = ("connection", "date", "server", "transfer-encoding")
            headers = {k.title(): v for k, v in response.getheaders() if k.lower() not in own}
            return Reply(response.status, response.read(), headers)
        finally:
            connection.close()

    return answer


@contextmanager
def dead_url():
    """An address that refuses connections: its port is taken, and nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        if sys.platform == "darwin":
            held.close()  # There, a connection to a port that is only bound hangs.
        yield f"http://127.0.0.1:{port}"


def files_of(folder, prefix=""):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def bypass_proxies(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
