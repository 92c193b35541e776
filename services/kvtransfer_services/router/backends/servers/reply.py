"""A worker's reply over HTTP, and the errors that it may stand for."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import NamedTuple

from fastapi.responses import Response

from kvtransfer import KVTransferError, PeerUnavailableError
from kvtransfer_services.router.http.requests import safe_headers
from kvtransfer_services.router.http.responses import MESSAGES_ERRORS, Json, WorkerRefusedError

_REFUSAL_HEADERS = ("Content-Type", "Retry-After", "WWW-Authenticate")
_STATUSES = {name: status for status, name in MESSAGES_ERRORS.items()}


class ServerReply(NamedTuple):
    """An HTTP response whose body is yet to be read."""

    status: int
    headers: Mapping[str, str]
    read_some: Callable[[], Awaitable[bytes]]

    @property
    def is_stream(self) -> bool:
        return self.status == 200 and "event-stream" in self.headers.get("Content-Type", "")

    async def read(self) -> bytes:
        pieces = []
        while piece := await self.read_some():
            pieces.append(piece)
        return b"".join(pieces)

    async def checked(self) -> bytes:
        """Read the whole body, or raise the error that the status stands for."""
        body = await self.read()
        if self.status != 200:
            raise _error(self.status, body, safe_headers(self.headers, _REFUSAL_HEADERS))
        return body

    async def json(self) -> Json:
        return parse_reply(await self.checked())[0]

    async def events(self) -> AsyncIterator[bytes]:
        """Yield a stream's whole events, as many at a time as have arrived."""
        begun = bytearray()
        while piece := await self.read_some():
            if not begun and piece.endswith(b"\n\n"):
                yield piece
                continue
            searched = max(len(begun) - 1, 0)
            begun += piece
            if (end := begun.rfind(b"\n\n", searched)) >= 0:
                yield bytes(begun[: end + 2])
                del begun[: end + 2]


def parse_reply(data: bytes) -> tuple[Json, bool]:
    """Parse a body or an event, and say whether it may be an answer's last.

    An engine also fails with status 200: in an event, or by cutting the answer short.
    """
    try:
        body: Json = json.loads(data)
        error, choices = body.get("error"), body.get("choices") or ()
        reasons = {choice.get("finish_reason") for choice in choices} - {None}
        status = error and _status_of(error)
        if (body.get("response") or body).get("status") in ("cancelled", "failed"):
            reasons.add("abort")
    except (ValueError, TypeError, AttributeError):
        raise PeerUnavailableError("its reply is not one of an engine's") from None
    if status:
        raise _error(status, data, {"Content-Type": "application/json"})
    if {"abort", "error"} & reasons:
        raise PeerUnavailableError("it aborted the request")
    return body, bool(reasons or not choices)


def _status_of(error: Json) -> int:
    """Read an error object's status. Anthropic's has only its type."""
    code = str(error.get("code"))
    return int(code) if code.isdecimal() else _STATUSES.get(error.get("type", ""), 500)


def _error(status: int, body: bytes, headers: Mapping[str, str]) -> Exception:
    if 400 <= status < 500:
        return WorkerRefusedError(Response(body, status, headers))
    kind = KVTransferError if status == 500 else PeerUnavailableError
    return kind(f"it failed with status {status}; the engine's log says why")
