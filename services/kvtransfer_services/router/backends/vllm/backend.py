"""Sends a request's two legs to vLLM workers, one after the other, and relays the reply."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from fastapi.responses import Response

from kvtransfer import PeerUnavailableError
from kvtransfer_services.router.backends.base import Attempt, EngineBackend, WorkerRequest
from kvtransfer_services.router.backends.vllm.client import VllmReply, client_of, parse_reply
from kvtransfer_services.router.backends.vllm.request import VllmRequest, without_peers
from kvtransfer_services.router.fleet.worker import Reservation
from kvtransfer_services.router.http.responses import (
    Emit,
    Json,
    WorkerRefusedError,
    dump_json,
    event,
)
from kvtransfer_services.router.status.metrics import total_handoff


@dataclass
class VllmBackend(EngineBackend[Json]):
    """Sends the client's own `body`. `request` is our estimate of it, which no worker sees."""

    request: WorkerRequest
    body: VllmRequest
    emit: Emit

    def can_split(self, attempt: Attempt) -> bool:
        return self.body.can_split

    async def prefill(self, attempt: Attempt, load: Reservation, cached: int) -> Json | None:
        body, client = self.body, client_of(load.worker)
        attempt.prefill_leg.enter_context(Reservation(load.worker, requests=0))
        # The offer is freed by name, since its ticket may be on its way just as the client leaves.
        attempt.prefill_leg.callback(client.abandon, call := client.name_call())
        with load:
            reply = await client.fetch(body.path, body.for_prefill(call), body.headers)
        attempt.record.on_prefill_done()
        return ticket if isinstance(ticket := reply.get("kv_transfer_params"), dict) else None

    async def decode(self, attempt: Attempt, offer: Json | None) -> None:
        if offer:
            # A refusal may quote the body, ticket and all. So we ask again, without one.
            with suppress(WorkerRefusedError):
                await self._relay(attempt, offer)
                return
        await attempt.prefill_leg.aclose()
        await self._relay(attempt, None)

    def remainder(self) -> None:
        """Return None, since the state of vLLM's parsers cannot move to another worker."""

    async def _relay(self, attempt: Attempt, ticket: Json | None) -> None:
        """Call decode, and emit its reply without any ticket and with `kv_transfer` at its end."""
        body, record, client = self.body, attempt.record, client_of(attempt.decode.worker)
        call, asking, has_one_choice = client.name_call(), asyncio.Lock(), body.choices == 1

        async def kv_transfer() -> Json:
            """Ask how the KV arrived. It stays None if the worker cannot say."""
            async with asking:
                if record.handoff is None:
                    handoffs, *seconds = await client.handoffs(call)
                    if handoffs or not ticket:
                        attempt.metrics.on_handoff(record, total_handoff(handoffs), *seconds)
            return {"kv_transfer": record.handoff and vars(record.handoff)}

        record.on_decode_called(alone=not ticket)
        sending = client.send(body.path, body.for_decode(call, ticket), body.headers)
        async with sending as reply, AsyncExitStack() as stack:
            if not reply.is_stream:
                whole = without_peers(await reply.json()) | await kv_transfer()
                await self.emit(Response(dump_json(whole), media_type="application/json"))
                return
            stack.push_async_callback((events := _events(reply, kv_transfer)).aclose)
            async for part in events:
                if not attempt.has_output:
                    attempt.has_output = True
                    await attempt.prefill_leg.aclose()
                    # Ask early, as a stream may be long or never reach its end.
                    stack.callback(asyncio.create_task(kv_transfer()).cancel)
                if has_one_choice:
                    attempt.metrics.on_token(record, 0)
                await self.emit(part)


async def _events(
    reply: VllmReply, last_fields: Callable[[], Awaitable[Json]]
) -> AsyncGenerator[bytes, None]:
    """Yield a stream's events as they came, with more fields in the last one."""
    begun, held = False, None
    async for line in reply.lines():
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:"):
            if begun and line.startswith(b":"):  # vLLM's way of keeping proxies from giving up.
                yield line + b"\n\n"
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
            yield line + b"\n\n"
            return
        # This event may be the last, which only the next one shows.
        begun, held = True, without_peers(chunk) if is_finished else None
        if held is None:
            yield line + b"\n\n"
    raise PeerUnavailableError("its stream ended before the answer did")
