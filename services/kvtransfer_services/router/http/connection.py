"""A client's connection, bounded in what it may hold and for how long."""

import asyncio
from http import HTTPStatus
from typing import Any, NoReturn

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvtransfer_services.router.http import limits
from kvtransfer_services.router.http.responses import RETRY_SOON, ApiError


class ClientConnection(HttpToolsProtocol):
    """Adds timeouts and size limits to uvicorn's protocol, which has none for reading or writing.

    `deadlines` holds, oldest first, all of a server's connections that wait for their client. They
    make way for new ones, so idle and slow clients cannot keep anyone out.
    """

    def __init__(
        self, deadlines: dict["ClientConnection", asyncio.TimerHandle], **rest: Any
    ) -> None:
        super().__init__(**rest)
        self._deadlines = deadlines
        self._overhead = 0
        """The bytes received since the last piece of a body."""
        self._is_arriving = self._ignores_input = False
        self._problem = ApiError(400, "the request is not valid HTTP")

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_deadline(limits.CLIENT_SECONDS)
        if len(self.connections) > limits.MAX_CONNECTIONS:
            full = f"the router has {limits.MAX_CONNECTIONS} connections; try again"
            next(iter(self._deadlines))._end(ApiError(503, full, headers=RETRY_SOON))

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_deadline()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._ignores_input:
            self._overhead += len(data)
            super().data_received(data)
            if self._overhead > limits.MAX_HEAD_BYTES and not self._ignores_input:
                self._end(_too_long())

    def on_message_begin(self) -> None:
        if self._is_answering:
            # Pipelined requests would pile up. HTTP has the client send them again.
            self.cycle.keep_alive, self._ignores_input = False, True
            raise ValueError
        super().on_message_begin()
        self._is_arriving = True
        self._set_deadline(limits.CLIENT_SECONDS)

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
            self._clear_deadline()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._is_arriving and self in self.connections:
            self._unset_keepalive_if_required()  # Ours also covers an answer that is never read.
            self._set_deadline(self.timeout_keep_alive)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._set_deadline(limits.CLIENT_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._is_answering and not self._is_arriving:
            self._clear_deadline()

    def send_400_response(self, msg: str) -> None:
        if not self._ignores_input:
            self._end(self._problem)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _refuse(self, problem: ApiError) -> NoReturn:
        """Stop the parser, upon which uvicorn calls `send_400_response`."""
        self._problem = problem
        raise ValueError

    def _set_deadline(self, seconds: float) -> None:
        self._clear_deadline()
        unsent = self.transport.get_write_buffer_size()
        self._deadlines[self] = self.loop.call_later(seconds, self._expire, unsent)

    def _clear_deadline(self) -> None:
        if timer := self._deadlines.pop(self, None):
            timer.cancel()

    def _expire(self, unsent: int) -> None:
        """End the connection, unless the client has read some of its answer meanwhile."""
        if 0 < self.transport.get_write_buffer_size() < unsent:
            self._set_deadline(limits.CLIENT_SECONDS)
        else:
            self._end(ApiError(408, f"the request took over {limits.CLIENT_SECONDS:g} s to arrive"))

    def _end(self, error: ApiError) -> None:
        """Close the connection. Say why, unless that would be mistaken for an answer."""
        self._clear_deadline()
        self.connections.discard(self)
        cycle, self._ignores_input = self.cycle, True
        is_new = cycle is None or (self._is_arriving and cycle.scope is not self.scope)
        if (is_new or not cycle.response_started) and not self.transport.is_closing():
            self.transport.write(_encode(error))
        self.transport.abort()


def _too_long() -> ApiError:
    most = f"{limits.MAX_HEADERS} headers of {limits.MAX_HEAD_BYTES >> 10} KiB in all"
    return ApiError(431, f"a request may have {most}")


def _encode(error: ApiError) -> bytes:
    response = error.response()
    lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}", "Connection: close"]
    lines += [f"{name.title()}: {value}" for name, value in response.headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + response.body
