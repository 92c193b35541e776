"""What a client is shown of vLLM's reply."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi.responses import Response

from kvtransfer.errors import KVTransferError, PeerUnavailableError
from kvtransfer_services.router.backends.vllm.client import Reply
from kvtransfer_services.router.backends.vllm.request import without_peers
from kvtransfer_services.router.http.errors import Refusal
from kvtransfer_services.router.http.responses import Answer, Json, event

_HEADERS = ("Content-Type", "Retry-After", "WWW-Authenticate")


async def whole(reply: Reply) -> Json:
    """The object of a reply that went well."""
    body = await reply.read()
    if 400 <= reply.status < 500:
        headers = {name: reply.headers[name] for name in _HEADERS if name in reply.headers}
        raise Refusal(reply.status, body, headers)
    if reply.status != 200:
        raise _failed(reply.status)
    return _parse(body)


async def shown(reply: Reply, recount: Callable[[], Awaitable[Json | None]]) -> Answer:
    """The reply as it came, but without any ticket, and with `kv_transfer` at its end."""
    if reply.status != 200 or "event-stream" not in reply.headers.get("Content-Type", ""):
        body = without_peers(await whole(reply)) | {"kv_transfer": await recount()}
        yield Response(json.dumps(body, separators=(",", ":")), media_type="application/json")
        return
    begun, held = False, None
    async for line in _lines(reply):
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:"):
            if begun and line.startswith(b":"):  # vLLM's way of keeping proxies from giving up.
                yield line + b"\n\n"
            continue
        if data == b"[DONE]" and held:
            await reply.read()  # Or the connection could not be used again.
            yield event(held | {"kv_transfer": await recount()})
            return
        if held:
            yield event(held)
        try:
            chunk, held = _parse(data), None
        except Refusal:
            if not begun:
                raise
            yield line + b"\n\n"
            return
        begun = True
        # Only the next event shows whether this one is the last.
        if _finish_reasons(chunk) or not chunk.get("choices"):
            held = without_peers(chunk)
        else:
            yield line + b"\n\n"
    raise PeerUnavailableError("its stream ended before the answer did")


async def _lines(reply: Reply) -> AsyncIterator[bytes]:
    """Of any length: the first may have all of a long prompt's token ids."""
    begun: list[bytes] = []
    async for piece in reply.pieces:
        *ended, rest = piece.split(b"\n")
        for end in ended:
            yield b"".join([*begun, end])
            begun = []
        begun.append(rest)


def _parse(data: bytes) -> Json:
    """vLLM also fails with status 200: in an event, or by cutting the answer short."""
    try:
        body: Json = json.loads(data)
        error, reasons = body.get("error"), _finish_reasons(body)
        status = error and int(error.get("code") or 500)
    except (ValueError, TypeError, AttributeError):
        raise PeerUnavailableError("its reply is not one of vLLM's") from None
    if status and 400 <= status < 500:
        raise Refusal(status, data, {"Content-Type": "application/json"})
    if status:
        raise _failed(status)
    if {"abort", "error"} & reasons:
        raise PeerUnavailableError("it aborted the request")
    return body


def _finish_reasons(body: Json) -> set[str]:
    return {choice.get("finish_reason") for choice in body.get("choices") or ()} - {None}


def _failed(status: int) -> KVTransferError:
    kind = KVTransferError if status == 500 else PeerUnavailableError
    return kind(f"it failed with status {status}; vLLM's log says why")
