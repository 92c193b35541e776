"""Sends a client's request to vLLM workers, and relays the reply. sglang.py builds on this.

Prefill's ticket comes over `kv_port` as soon as prefill holds blocks for the whole prompt, so both
legs run at once. If either worker is of the first release, it comes with prefill's reply.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fastapi.responses import Response

from kvtransfer import Handoff, KVTransferError, PeerUnavailableError, Ticket
from kvtransfer.client.values import EARLY_FIELD, FAILURE_FIELD, SECONDS_FIELD, VLLM, ticket_params
from kvtransfer.errors import TransportUnavailableError
from kvtransfer_services.router.backends.base import (
    Attempt,
    EngineBackend,
    WorkerRequest,
    held_prefix,
)
from kvtransfer_services.router.backends.servers.client import client_of
from kvtransfer_services.router.backends.servers.forward import new_response_id
from kvtransfer_services.router.backends.servers.request import ServerRequest, without_peers
from kvtransfer_services.router.backends.servers.streams import relay_chunks, relay_named
from kvtransfer_services.router.fleet.worker import RemoteWorker, Reservation
from kvtransfer_services.router.http.paths import CHAT, COMPLETIONS, RESPONSES
from kvtransfer_services.router.http.responses import (
    Emit,
    Json,
    WorkerRefusedError,
    dump_json,
)
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.status.record import total_handoff

_REPLY_SECONDS = 2.0
"""How long prefill's reply may trail a finished pull. An aborted request is not stored."""
_UNREADABLE = PeerUnavailableError.reason, TransportUnavailableError.reason

log = logging.getLogger(__name__)


class ServerOffer(NamedTuple):
    """What prefill gives decode."""

    params: Json
    """The `kv_transfer_params` that have a vLLM worker pull."""
    tokens: Sequence[int]
    """The prompt as prefill tokenized it, if prefill has said."""
    prefill: RemoteWorker
    reply: asyncio.Task[Json]


@dataclass
class VllmBackend(EngineBackend[ServerOffer]):
    """Sends the client's own `body`. `request` is our estimate of it, which no worker computes."""

    request: WorkerRequest
    body: ServerRequest
    emit: Emit
    settings: RouterSettings

    @property
    def seats(self) -> int:
        return len(self.body.prompts)

    def can_split(self, attempt: Attempt) -> bool:
        return self.body.can_split

    async def prefill(self, attempt: Attempt, load: Reservation, cached: int) -> ServerOffer | None:
        worker, client = load.worker, client_of(load.worker)
        overlaps = client.overlaps and client_of(attempt.decode.worker).overlaps
        holder, call = client_of(attempt.decode.holder), client.name_call()
        holding = held_prefix(attempt, self.request.prompt, worker, cached, self.settings)
        # A ticket also binds the media, of which our estimate knows nothing.
        pulls = overlaps and not self.body.media and holder.links.is_readable
        pulls &= worker.engine == attempt.decode.holder.engine == VLLM
        attempt.prefill_leg.enter_context(Reservation(worker, requests=0))
        async with holding if pulls else nullcontext() as prefix:
            with client.early_offer(call) as early:
                sending = self._send_prefill(attempt, load, call, overlaps, prefix)
                reply = asyncio.create_task(sending)
                attempt.prefill_leg.callback(_end_prefill, attempt, worker, call, reply)
                await asyncio.wait((early, reply), return_when=asyncio.FIRST_COMPLETED)
        if early.done() and not (reply.done() and reply.exception()):
            reply.add_done_callback(partial(count_failure, attempt, worker))
            offer = early.result()
            # vLLM would put this into prefill's reply, so that decode's `usage` is true.
            cache_hits = {"remote_prefill_cached_tokens": offer.cached_tokens}
            params = ticket_params(Ticket.from_proto(offer.ticket)) | cache_hits
            return ServerOffer(params, offer.tokens, worker, reply)
        params, tokens = _params(reply.result()), _prompt_tokens(reply.result())
        return ServerOffer(params, tokens, worker, reply) if "ticket" in params else None

    def prefill_body(self, attempt: Attempt, worker: RemoteWorker, call: str, asks: Json) -> bytes:
        cut = self.body.truncation(worker.max_model_len, attempt.decode.worker.max_model_len)
        return self.body.for_prefill(call, asks, cut)

    def decode_body(self, worker: RemoteWorker, call: str, offer: ServerOffer | None) -> bytes:
        params, tokens = offer[:2] if offer else ({}, ())
        more = (
            self.body.truncation(worker.max_model_len, offer.prefill.max_model_len) if offer else {}
        )
        if self.body.path == RESPONSES and not self.body.text("request_id"):
            more["request_id"] = new_response_id(worker)
        return self.body.for_decode(call, params, tokens, worker.max_model_len, more)

    async def _send_prefill(
        self, attempt: Attempt, load: Reservation, call: str, early: bool, prefix: Ticket | None
    ) -> Json:
        """Have the prompt computed, and return the reply."""
        body, holder = self.body, attempt.decode.holder
        links = client_of(attempt.decode.worker).links
        asks: Json = {EARLY_FIELD: links.piece(load.worker)} if early else {}
        if prefix:
            asks["ticket"] = ticket_params(prefix)["ticket"]
        with Reservation(load.worker, requests=0), load:
            leg = self.prefill_body(attempt, load.worker, call, asks)
            headers = attempt.record.headers("prefill", body.headers)
            reply = await client_of(load.worker).fetch(body.path, leg, headers, call)
        attempt.record.on_prefill_done()
        if _params(reply).get(FAILURE_FIELD) in _UNREADABLE:
            log.warning("%s could not read the cache of %s", load.worker.address, holder.address)
            client_of(holder).links.on_unreadable()
        return reply

    async def decode(self, attempt: Attempt, offer: ServerOffer | None) -> None:
        if offer:
            try:
                return await self.relay(attempt, offer)
            except WorkerRefusedError:
                if attempt.has_output:
                    raise
        # A refusal may quote the body, ticket and all. So we ask again, without one.
        await attempt.prefill_leg.aclose()
        return await self.relay(attempt, None)

    def remainder(self) -> None:
        """Return None, since the state of an engine's parsers cannot move to another worker."""

    async def relay(self, attempt: Attempt, offer: ServerOffer | None) -> None:
        """Call decode, and emit its reply without any ticket and with `kv_transfer` at its end."""
        body, record, worker = self.body, attempt.record, attempt.decode.worker
        client, asking, has_one_choice = client_of(worker), asyncio.Lock(), body.choices == 1
        call = client.name_call(is_ours=not body.body.get("background"))

        def on_handoff(handoff: Handoff, seconds: Sequence[float]) -> None:
            attempt.metrics.on_handoff(record, handoff, *seconds)
            if offer:
                client.links.on_pull(offer.prefill, handoff)

        async def kv_transfer() -> Json:
            """Ask how the KV arrived. It stays None if the worker cannot say."""
            async with asking:
                if record.handoff is None:
                    handoffs, *seconds = await client.handoffs(call)
                    if handoffs or not offer:
                        on_handoff(total_handoff(handoffs), seconds)
                if len(body.prompts) == 1:  # Or prefill may still be computing another.
                    await attempt.prefill_leg.aclose()
            return {"kv_transfer": record.handoff and vars(record.handoff)}

        record.on_decode_called(alone=not offer)
        leg, headers = self.decode_body(worker, call, offer), record.headers("decode", body.headers)
        async with client.send(body.path, leg, headers, call) as reply, AsyncExitStack() as stack:
            if not reply.is_stream:
                told = _params(whole := await reply.json())
                if has_one_choice and (seconds := told.get(SECONDS_FIELD)):  # That spares a call.
                    on_handoff(Handoff(**told["kv_transfer"]), seconds)
                whole = without_peers(whole) | await kv_transfer()
                await self.emit(Response(dump_json(whole), media_type="application/json"))
                return
            if body.path in (COMPLETIONS, CHAT):
                events = relay_chunks(reply, kv_transfer)
            else:
                events = relay_named(reply, kv_transfer, bool(body.body.get("background")))
            stack.push_async_callback(events.aclose)
            async for part in events:
                if not attempt.has_output:
                    attempt.has_output = True
                    # Ask early, as a stream may never reach its end. The task runs after the emit.
                    stack.callback(asyncio.create_task(kv_transfer()).cancel)
                if has_one_choice:
                    attempt.metrics.on_token(record, 0)
                await self.emit(part)


def _params(reply: Json) -> Json:
    return params if isinstance(params := reply.get("kv_transfer_params"), dict) else {}


def _prompt_tokens(reply: Json) -> Sequence[int]:
    """Return the prompt's ids, which a chat has at its top and a completion in its choice."""
    holders = reply, *(reply.get("choices") or ())
    return next(filter(None, (each.get("prompt_token_ids") for each in holders)), ())


def count_failure(attempt: Attempt, worker: RemoteWorker, reply: asyncio.Task[Json]) -> None:
    """Count a prefill that fails after its ticket. Decode finds that out itself, and computes."""
    match None if reply.cancelled() else reply.exception():
        case WorkerRefusedError(message=message):
            attempt.on_failure(worker, KVTransferError(message))
        case KVTransferError() as error:
            attempt.on_failure(worker, error)


def _end_prefill(
    attempt: Attempt, worker: RemoteWorker, call: str, reply: asyncio.Task[Json]
) -> None:
    """Free what prefill holds. After a confirmed pull, only let its request finish."""
    handoff = attempt.record.handoff
    if handoff and handoff.route == "disaggregated" and handoff.tokens:
        if not reply.done():
            asyncio.get_running_loop().call_later(_REPLY_SECONDS, reply.cancel)
        return
    reply.cancel()
    client_of(worker).abandon(call)  # By name, since its ticket may still be on its way.
