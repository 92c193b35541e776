"""A client's connection, bounded in what it may hold and for how long."""

import asyncio
import json
from http import HTTPStatus
from typing import Any, NoReturn

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvtransfer_services.router.http import limits
from kvtransfer_services.router.http.errors import Failure


class Connection(HttpToolsProtocol):
    """uvicorn waits for a request, and for its answer to be read, without any end or size.

    `lingering` holds, oldest first, a server's connections on which it is the client's turn. They
    make way for newcomers, so idle and slow clients cannot keep anyone out.
    """

    def __init__(self, lingering: dict["Connection", asyncio.TimerHandle], **rest: Any) -> None:
        super().__init__(**rest)
        self._lingering = lingering
        self._overhead = 0
        """Bytes since the last of a body."""
        self._is_arriving = self._is_deaf = False
        self._problem = Failure(400, "the request is not valid HTTP")

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._linger(limits.CLIENT_SECONDS)
        if len(self.connections) > limits.MAX_CONNECTIONS:
            full = f"the router has {limits.MAX_CONNECTIONS} connections; try again"
            next(iter(self._lingering))._end(Failure(503, full, headers={"Retry-After": "1"}))

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_lingering()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._is_deaf:
            self._overhead += len(data)
            super().data_received(data)
            if self._overhead > limits.MAX_HEAD_BYTES and not self._is_deaf:
                self._end(_too_long())

    def on_message_begin(self) -> None:
        if self._is_answering:
            # Pipelined requests would pile up. HTTP has the client send them again.
            self.cycle.keep_alive, self._is_deaf = False, True
            raise ValueError
        super().on_message_begin()
        self._is_arriving = True
        self._linger(limits.CLIENT_SECONDS)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= limits.MAX_HEADERS:
            self._refuse(_too_long())
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if size > limits.MAX_HEAD_BYTES:
            self._refuse(_too_long())
        self._overhead = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._overhead = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_arriving = False
        if self._is_answering:
            self._stop_lingering()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._is_arriving and self in self.connections:
            self._unset_keepalive_if_required()  # Ours also covers an answer that is never read.
            self._linger(self.timeout_keep_alive)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._linger(limits.CLIENT_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._is_answering and not self._is_arriving:
            self._stop_lingering()

    def send_400_response(self, msg: str) -> None:
        if not self._is_deaf:
            self._end(self._problem)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _refuse(self, problem: Failure) -> NoReturn:
        """Stops the parser, upon which uvicorn calls `send_400_response`."""
        self._problem = problem
        raise ValueError

    def _linger(self, seconds: float) -> None:
        self._stop_lingering()
        unsent = self.transport.get_write_buffer_size()
        self._lingering[self] = self.loop.call_later(seconds, self._expire, unsent)

    def _stop_lingering(self) -> None:
        if timer := self._lingering.pop(self, None):
            timer.cancel()

    def _expire(self, unsent: int) -> None:
        if 0 < self.transport.get_write_buffer_size() < unsent:
            self._linger(limits.CLIENT_SECONDS)
        else:
            self._end(Failure(408, f"the request took over {limits.CLIENT_SECONDS:g} s to arrive"))

    def _end(self, failure: Failure) -> None:
        """Say why, unless that would be taken for part of an answer, or for the next one."""
        self._stop_lingering()
        self.connections.discard(self)
        cycle, self._is_deaf = self.cycle, True
        is_new = cycle is None or (self._is_arriving and cycle.scope is not self.scope)
        if (is_new or not cycle.response_started) and not self.transport.is_closing():
            self.transport.write(_whole(failure))
        self.transport.abort()


def _too_long() -> Failure:
    most = f"{limits.MAX_HEADERS} headers of {limits.MAX_HEAD_BYTES >> 10} KiB in all"
    return Failure(431, f"a request may have {most}")


def _whole(failure: Failure) -> bytes:
    body = json.dumps(failure.body)
    headers = {"Content-Type": "application/json", "Content-Length": len(body)}
    headers |= {"Connection": "close", **(failure.headers or {})}
    lines = [f"HTTP/1.1 {failure.status} {HTTPStatus(failure.status).phrase}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", body]).encode()
