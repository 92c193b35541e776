"""A daemon's plain HTTP port, for probes. It loads no torch, so it answers from the start."""

import json
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from io import BytesIO
from socketserver import ThreadingTCPServer
from typing import Any

from kvtransfer.rpc.server import check_port
from kvtransfer.rpc.trust import Address, Trust

_CONNECTIONS = 64
_HEAD_BYTES = 8 << 10
_READ_TIMEOUT = 2.0
"""Seconds for a client to send its request."""


@dataclass(frozen=True)
class Page:
    """An HTTP response."""

    status: int
    body: bytes
    content_type: str = "application/json"


class Monitor:
    """A daemon's state and the pages that show it. They need no token, so hold no secret."""

    def __init__(self) -> None:
        self.pages: dict[str, Callable[[], Page]] = {"/health": self._health, "/ready": self._ready}
        self._state: Mapping[str, object] = {"status": "waiting", "waiting_for": ["torch"]}

    def wait_for(self, what: str) -> None:
        self._state = {"status": "waiting", "waiting_for": [what]}

    def become(self, status: str) -> None:
        """Set the status to "ready", "draining" or "failed"."""
        self._state = {"status": status}

    def _health(self) -> Page:
        failed = self._state["status"] == "failed"
        return _verdict(not failed, self._state if failed else {"status": "ok"})

    def _ready(self) -> Page:
        state = self._state
        return _verdict(state["status"] == "ready", state)


def _verdict(good: bool, body: Mapping[str, object]) -> Page:
    return Page(200 if good else 503, json.dumps(body).encode())


@contextmanager
def monitored(host: str, port: int | None, trust: Trust) -> Iterator[Monitor]:
    """Make a monitor, and serve its pages during the block if there is a port."""
    monitor = Monitor()
    if port is None:
        yield monitor
        return
    check_port(listen := Address(host, port), trust)
    with _Server(listen, monitor) as server:
        threading.Thread(target=server.serve_forever, name="kvtransfer-http", daemon=True).start()
        try:
            yield monitor
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    """An HTTP server with a thread for each of a bounded number of connections."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = _CONNECTIONS

    def __init__(self, listen: Address, monitor: Monitor) -> None:
        self.address_family = listen.family
        self.monitor, self._open = monitor, deque[socket.socket](maxlen=_CONNECTIONS)
        super().__init__((listen.host, listen.port), _Handler)

    def verify_request(self, request: Any, address: Any) -> bool:
        """Close the oldest connection if needed, so that slow clients cannot keep a probe out."""
        if len(self._open) == _CONNECTIONS:
            with suppress(OSError):  # It has usually long been closed.
                self._open[0].shutdown(socket.SHUT_RDWR)
        self._open.append(request)
        return True

    def finish_request(self, *connection: Any) -> None:
        with suppress(OSError):  # A prober hangs up when it has waited long enough.
            super().finish_request(*connection)


class _Handler(BaseHTTPRequestHandler):
    """Answers one GET, and reads no more than `_HEAD_BYTES` of it."""

    server: _Server
    timeout = _READ_TIMEOUT

    def setup(self) -> None:
        super().setup()
        head = b""
        with self.rfile as stream:
            while (line := stream.readline(_HEAD_BYTES - len(head))).strip():
                head += line
        self.rfile = BytesIO(head)

    def do_GET(self) -> None:
        pages = self.server.monitor.pages
        make = pages.get(self.path.partition("?")[0])
        page = make() if make else Page(404, json.dumps({"pages": list(pages)}).encode())
        self.send_response(page.status)
        self.send_header("Content-Type", page.content_type)
        self.send_header("Content-Length", str(len(page.body)))
        self.end_headers()
        self.wfile.write(page.body)

    def log_message(self, *_: Any) -> None:
        """Log nothing, since probes come every few seconds."""
