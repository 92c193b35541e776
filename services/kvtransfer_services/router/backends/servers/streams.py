"""Relays a worker's stream of events, without any ticket and with `kv_transfer` in the last one.

Most events are passed on as they came. Only one that may begin, end or fail the answer is parsed.
"""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

from kvtransfer import PeerUnavailableError
from kvtransfer_services.router.backends.servers.reply import ServerReply, parse_reply
from kvtransfer_services.router.backends.servers.request import without_peers
from kvtransfer_services.router.http.responses import Json, WorkerRefusedError, event

LastFields = Callable[[], Awaitable[Json]]

_PEERS = b'_transfer_params"'
_NOTABLE_CHUNK = re.compile(rb'"(?:finish_reason": ?"|error"|choices": ?\[\])|\[DONE\]|' + _PEERS)
_OPENING = ("response.created", "response.in_progress")
"""An engine sends these before it has the prompt's KV."""
_CLOSING = ("response.completed", "response.incomplete", "message_stop")
_FAILING = ("response.failed", '"error"')
_NOTABLE_EVENT = re.compile("|".join((*_OPENING, *_CLOSING, *_FAILING)).encode() + b"|" + _PEERS)


async def _events(
    reply: ServerReply, is_plain: Callable[[bytes], bool]
) -> AsyncIterator[tuple[bytes, bytes | None]]:
    """Yield each event with its data. A comment has none, nor has a run of events that `is_plain`.

    The caller stops at the answer's last event, so the stream's end is an error.
    """
    async for blocks in reply.events():
        if is_plain(blocks):
            yield blocks, None
            continue
        for block in blocks.split(b"\n\n"):
            lines = (line[5:].strip() for line in block.split(b"\n") if line.startswith(b"data:"))
            # A comment keeps proxies from giving up.
            if (data := next(lines, None)) is not None or block.startswith(b":"):
                yield block + b"\n\n", data
    raise PeerUnavailableError("its stream ended before the answer did")


async def relay_chunks(reply: ServerReply, last_fields: LastFields) -> AsyncGenerator[bytes, None]:
    """Yield the chunks of a completion or a chat, but not its [DONE]."""
    begun, held = False, None

    def is_plain(blocks: bytes) -> bool:
        return begun and not held and not _NOTABLE_CHUNK.search(blocks)

    async for block, data in _events(reply, is_plain):
        if data is None:
            if begun:
                yield block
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
            yield block
            return
        # This event may be the last, which only the next one shows.
        begun, held = True, without_peers(chunk) if is_finished else None
        if held is None:
            yield event(without_peers(chunk)) if _PEERS in data else block


async def relay_named(
    reply: ServerReply, last_fields: LastFields, opens_at_once: bool = False
) -> AsyncGenerator[bytes, None]:
    """Yield the events of a response or a message.

    The opening ones wait for the first output, so that until then another worker can take over.
    """
    begun, opening = opens_at_once, b""

    def is_plain(blocks: bytes) -> bool:
        return begun and not _NOTABLE_EVENT.search(blocks)

    async for block, data in _events(reply, is_plain):
        if data is None:
            if begun:
                yield block
            continue
        body, _ = parse_reply(data)
        if (name := body.get("type")) in _CLOSING:
            block = await _rewritten(body, last_fields)
            await reply.read()
            yield opening + block
            return
        opening += await _rewritten(body, None) if name in _OPENING or _PEERS in data else block
        if begun or name not in _OPENING:
            yield opening
            begun, opening = True, b""


async def _rewritten(body: Json, last_fields: LastFields | None) -> bytes:
    """Write an event again. It may have the whole response or message inside."""
    more = await last_fields() if last_fields else {}
    for name in ("response", "message"):
        if isinstance(inner := body.get(name), dict):
            more = {name: without_peers(inner) | more}
    return event(without_peers(body) | more, body["type"])
