"""Sends the legs of a request to SGLang workers, in a fleet that may also have vLLM workers.

SGLang's decode computes no prompt, so it always needs a prefill worker. It finds the ticket and the
first token in a room. An SGLang prefill serves that room itself. For a vLLM prefill we post both in
a room of decode's own.
"""

import asyncio
import base64
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from kvtransfer import InvalidRequestError, KVTransferError, PeerUnavailableError, Ticket
from kvtransfer.client.values import CALL_FIELD, SGLANG, VLLM
from kvtransfer.rpc.v1.rooms_pb2 import FirstToken, RoomEvent
from kvtransfer.rpc.v1.worker_pb2 import Logprobs
from kvtransfer_services.router.backends.base import Attempt
from kvtransfer_services.router.backends.servers.client import ServerClient, client_of
from kvtransfer_services.router.backends.servers.vllm import ServerOffer, VllmBackend, count_failure
from kvtransfer_services.router.fleet.worker import RemoteWorker, Reservation
from kvtransfer_services.router.http.paths import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from kvtransfer_services.router.http.responses import Json, WorkerRefusedError, dump_request

_OWN_FIELDS = {
    VLLM: (
        *("add_generation_prompt", "add_special_tokens", "chat_template", "documents"),
        *("truncate_prompt_tokens", "structured_outputs", "allowed_token_ids", "bad_words"),
        *("thinking_token_budget", "logprob_token_ids", "vllm_xargs", "watermarking"),
    ),
    SGLANG: (
        *("input_ids", "thinking", "reasoning", "task", "lora_path", "extra_key", "session_params"),
        *("regex", "ebnf", "json_schema", "custom_logit_processor", "watermark"),
    ),
}
"""Fields that shape the prompt or the first token, and that the other engine ignores."""
_MOST_LOGPROBS = 20


@dataclass
class SglangBackend(VllmBackend):
    """Handles each leg that an SGLang worker takes part in, and leaves the rest to its base."""

    _room: int = field(init=False, default=0)
    _refusal: WorkerRefusedError | None = field(init=False, default=None)

    def _own_fields(self, engine: str) -> list[str]:
        return [name for name in _OWN_FIELDS[engine] if self.body.body.get(name) is not None]

    @property
    def _crosses(self) -> bool:
        """Whether one engine can prefill the request for the other."""
        body = self.body
        is_plain = not (body.media or any(map(self._own_fields, _OWN_FIELDS)))
        return body.can_split and is_plain and body.path in (COMPLETIONS, CHAT)

    @property
    def _has_no_room(self) -> bool:
        """Whether SGLang cannot split the request. Its Messages API has no field for a room."""
        body = self.body
        return body.path == MESSAGES or (body.path == RESPONSES and not body.can_split)

    def prefers(self, decode: RemoteWorker) -> bool:
        """SGLang refuses several samples of a prompt, and may have only vLLM to prefill for it."""
        if self._own_fields(SGLANG):
            return decode.engine == SGLANG
        return decode.engine != SGLANG or (self._crosses and self.body.choices == 1)

    def can_prefill(self, attempt: Attempt, worker: RemoteWorker) -> bool:
        decode = attempt.decode.worker
        if worker.engine == SGLANG and self._has_no_room:
            return False
        if worker.engine == SGLANG and not (
            client_of(worker).overlaps and client_of(decode).overlaps
        ):
            return False  # Its reply never has a ticket.
        return self._crosses or worker.engine == decode.engine

    async def prefill(self, attempt: Attempt, load: Reservation, cached: int) -> ServerOffer | None:
        # The prompts of a batch take the rooms that follow.
        self._room, self._refusal = 1 + secrets.randbits(62), None
        if load.worker.engine == SGLANG and self.body.path == RESPONSES:
            # That API has no field for our call's name, so no early ticket comes.
            attempt.prefill_leg.enter_context(Reservation(load.worker, requests=0))
            reply = asyncio.create_task(self._send_prefill(attempt, load, "", False, None))
            attempt.prefill_leg.callback(reply.cancel)
            reply.add_done_callback(partial(count_failure, attempt, load.worker))
            return ServerOffer({}, (), load.worker, reply)
        try:
            return await super().prefill(attempt, load, cached)
        except WorkerRefusedError as error:
            self._refusal = error
            raise

    def prefill_body(self, attempt: Attempt, worker: RemoteWorker, call: str, asks: Json) -> bytes:
        body, decodes = self.body, attempt.decode.worker.engine == SGLANG
        if worker.engine == SGLANG:
            fields = {name: each for name, each in body.body.items() if name != "stream_options"}
            more: Json = {"store": False} if body.path == RESPONSES else {} if decodes else {"n": 1}
            return self._leg(fields | {"stream": False} | more, worker, call)
        if not decodes:
            return super().prefill_body(attempt, worker, call, asks)
        # vLLM's token is the first of the answer, so it must be sampled as such, and come as an id.
        shown = "return_token_ids", "return_tokens_as_token_ids", "include_reasoning"
        first: Json = dict.fromkeys(shown, True) | {"min_tokens": min(body.number("min_tokens"), 1)}
        if 0 < (top := body.number("top_logprobs")) < _MOST_LOGPROBS:
            first["top_logprobs"] = top + 1  # It lists the sampled token among them, however poor.
        return body.for_prefill(call, asks, first)

    async def decode(self, attempt: Attempt, offer: ServerOffer | None) -> None:
        if attempt.decode.worker.engine != SGLANG:
            return await super().decode(attempt, offer)
        try:
            return await self._decode_in_room(attempt, offer)
        except WorkerRefusedError as refusal:
            if str(self._room).encode() not in refusal.data:
                raise
        # It quotes the body, room and all. So we ask again, without one.
        return await super().decode(attempt, None)

    async def _decode_in_room(self, attempt: Attempt, offer: ServerOffer | None) -> None:
        worker = attempt.decode.worker
        if not offer:
            raise self._refusal or self._why_no_prefill(attempt)
        if offer.prefill.engine != SGLANG:
            client, ticket = client_of(worker), base64.b64decode(offer.params["ticket"])
            await client.post(
                RoomEvent(room=self._room, ticket=Ticket.from_bytes(ticket).to_proto())
            )
            posting = asyncio.create_task(_post_first_token(client, self._room, offer))
            attempt.prefill_leg.callback(posting.cancel)
        return await self.relay(attempt, offer)

    def _why_no_prefill(self, attempt: Attempt) -> KVTransferError:
        if self._has_no_room:
            return InvalidRequestError(
                "SGLang cannot disaggregate /v1/messages, nor a response that is in the background "
                "or continues another; use /v1/chat/completions, or vLLM workers"
            )
        if self._crosses or attempt.record.prefill or attempt.failed:
            return PeerUnavailableError("no prefill worker gave it KV, and it computes no prompt")
        lacks = ["echo", "prompt logprobs", *self._own_fields(VLLM), *self._own_fields(SGLANG)]
        return InvalidRequestError(
            "vLLM prefills for SGLang here, so a request must be one prompt of text, without "
            + " or ".join(lacks)
        )

    def decode_body(self, worker: RemoteWorker, call: str, offer: ServerOffer | None) -> bytes:
        if not offer or worker.engine != SGLANG:
            return super().decode_body(worker, call, offer)
        if offer.prefill.engine == SGLANG:
            return self._leg(self.body.body, offer.prefill, call)
        tokens = {"input_ids" if self.body.is_chat else "prompt": list(offer.tokens)}
        return self._leg(self.body.body | tokens, worker, call)

    def _leg(self, body: Json, host: RemoteWorker, call: str) -> bytes:
        """Build a body for SGLang, with a room that `host` serves."""
        at, params = host.target.watched, body.get("custom_params")
        room = {"bootstrap_host": at.host, "bootstrap_port": at.port, "bootstrap_room": self._room}
        named = (params if isinstance(params, dict) else {}) | {CALL_FIELD: call}
        return dump_request(body | room | {"custom_params": named})


async def _post_first_token(decode: ServerClient, room: int, offer: ServerOffer) -> None:
    """Pass vLLM's token on. If prefill fails, have decode fail too, and the loop try again."""
    try:
        event = RoomEvent(room=room, first_token=_first_token(await asyncio.shield(offer.reply)))
    except (KVTransferError, WorkerRefusedError, LookupError, TypeError, ValueError):
        event = RoomEvent(room=room, failure="its reply had no first token")
    with suppress(KVTransferError):  # Then decode's own call fails too.
        await decode.post(event)


def _first_token(reply: Json) -> FirstToken:
    """Read a completion or a chat of one token, whose logprobs name tokens as "token_id:N"."""
    choice, params = reply["choices"][0], reply["kv_transfer_params"]
    cached = params.get("remote_prefill_cached_tokens")
    first = FirstToken(token=choice["token_ids"][0], cached_tokens=cached)
    if not (scores := choice.get("logprobs")):
        return first
    if "content" in scores:
        logprob, listed = (scores["content"][0][key] for key in ("logprob", "top_logprobs"))
        top = {each["token"]: each["logprob"] for each in listed}
    else:
        logprob, top = scores["token_logprobs"][0], scores["top_logprobs"][0] or {}
    best = sorted(top, key=top.__getitem__, reverse=True)
    tokens, logprobs = [int(name.partition(":")[2]) for name in best], [top[name] for name in best]
    first.logprobs.CopyFrom(Logprobs(logprob=logprob, top_tokens=tokens, top_logprobs=logprobs))
    return first
