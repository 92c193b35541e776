"""Relays a worker's stream of events, without any ticket and with `kv_transfer` in the last one.

Most events are passed on as they came. Only one that may begin, end or fail the answer is parsed.
"""

import re
from collections.abc import AsyncGenerator, Awaitable, Callable

from kvtransfer import PeerUnavailableError
from kvtransfer_services.router.backends.servers.reply import ServerReply, parse_reply
from kvtransfer_services.router.backends.servers.request import without_peers
from kvtransfer_services.router.http.responses import Json, WorkerRefusedError, event

LastFields = Callable[[], Awaitable[Json]]

_CUT_SHORT = "its stream ended before the answer did"
_PEERS = b'_transfer_params"'
_NOTABLE_CHUNK = re.compile(rb'"(?:finish_reason": ?"|error"|choices": ?\[\])|\[DONE\]|' + _PEERS)
_OPENING = ("response.created", "response.in_progress")
"""An engine sends these before it has the prompt's KV."""
_CLOSING = ("response.completed", "response.incomplete", "response.failed", "message_stop")
_NOTABLE_EVENT = re.compile("|".join((*_OPENING, *_CLOSING, '"error"')).encode() + b"|" + _PEERS)


def _data_of(block: bytes) -> bytes | None:
    lines = (line for line in block.split(b"\n") if line.startswith(b"data:"))
    return next((line[5:].strip() for line in lines), None)


async def relay_chunks(reply: ServerReply, last_fields: LastFields) -> AsyncGenerator[bytes, None]:
    """Yield the chunks of a completion or a chat, but not its [DONE]."""
    begun, held = False, None
    async for blocks in reply.events():
        if begun and not held and not _NOTABLE_CHUNK.search(blocks):
            yield blocks
            continue
        for block in blocks.split(b"\n\n"):
            if (data := _data_of(block)) is None:
                if begun and block.startswith(b":"):  # It keeps proxies from giving up.
                    yield block + b"\n\n"
                continue
            if data == b"[DONE]" and held:
                await reply.read()  # Or the connection could not be used again.
                yield event(held | await last_fields())
                return
            if held:
                yield event(held)
            try:
                chunk, is_finished = parse_reply(data)
            except WorkerRefusedError:
                if not begun:
                    raise
                yield block + b"\n\n"
                return
            # This event may be the last, which only the next one shows.
            begun, held = True, without_peers(chunk) if is_finished else None
            if held is None:
                yield event(without_peers(chunk)) if _PEERS in data else block + b"\n\n"
    raise PeerUnavailableError(_CUT_SHORT)


async def relay_named(
    reply: ServerReply, last_fields: LastFields, opens_at_once: bool = False
) -> AsyncGenerator[bytes, None]:
    """Yield the events of a response or a message.

    The opening ones wait for the first output, so that until then another worker can take over.
    """
    begun, opening = opens_at_once, b""
    async for blocks in reply.events():
        if begun and not _NOTABLE_EVENT.search(blocks):
            yield blocks
            continue
        for block in blocks.split(b"\n\n"):
            if (data := _data_of(block)) is None:
                if begun and block.startswith(b":"):
                    yield block + b"\n\n"
                continue
            body, _ = parse_reply(data)
            if (name := body.get("type")) in (*_OPENING, *_CLOSING) or _PEERS in data:
                block = await _rewritten(body, last_fields if name in _CLOSING else None)
            else:
                block += b"\n\n"
            if name in _OPENING and not begun:
                opening += block
                continue
            if name in _CLOSING:
                await reply.read()
            yield opening + block
            if name in _CLOSING:
                return
            begun, opening = True, b""
    raise PeerUnavailableError(_CUT_SHORT)


async def _rewritten(body: Json, last_fields: LastFields | None) -> bytes:
    """Write an event again. It may have the whole response or message inside."""
    more = await last_fields() if last_fields else {}
    for name in ("response", "message"):
        if isinstance(inner := body.get(name), dict):
            more = {name: without_peers(inner) | more}
    return event(without_peers(body) | more, body["type"])
