"""Sends a client's request to vLLM workers, one leg after the other, and relays the reply.

vLLM judges the request, so nothing here refuses a field, however wrong its type.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fastapi.responses import Response

from kvtransfer import KVTransferError, PeerUnavailableError, Prompt, Sampling
from kvtransfer.client.values import CALL_FIELD
from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.router.backends.base import Attempt, EngineBackend, WorkerRequest
from kvtransfer_services.router.backends.vllm.client import VllmReply, client_of, parse_reply
from kvtransfer_services.router.fleet.fleet import ROLES, Fleet
from kvtransfer_services.router.fleet.worker import RemoteWorker, Reservation
from kvtransfer_services.router.http.responses import (
    Emit,
    Json,
    WorkerRefusedError,
    dump_json,
    event,
)
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.status.metrics import total_handoff

_PEER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
"""These name addresses for a worker to dial, so no client may set one or see one."""
_ANSWER_FIELDS = ("stream_options", "max_completion_tokens", "min_tokens", "return_token_ids")
_TEMPLATE_FIELDS = (
    "model",
    "tools",
    "add_generation_prompt",
    "add_special_tokens",
    "continue_final_message",
    "chat_template",
    "chat_template_kwargs",
)
_NEED_LOGITS = ("prompt_logprobs", "prompt_logprob_token_ids")
_NO_PLAIN_PROMPT = ("echo", "use_beam_search", "prompt_embeds")

_MEDIA_TOKENS = 512
_BYTES_PER_TOKEN = 4
_BYTES_PER_SECOND = 1e6
"""The speed that /tokenize is allowed. Tokenizers are several times faster."""


def without_peers(body: Mapping[str, Any]) -> Json:
    return {name: value for name, value in body.items() if name not in _PEER_FIELDS}


@dataclass(frozen=True)
class VllmRequest:
    path: str
    body: Json
    headers: Mapping[str, str]

    def for_prefill(self, call: str) -> bytes:
        """Build prefill's body. It keeps all that may shape the prompt, and asks for one token."""
        body = {name: value for name, value in self.body.items() if name not in _ANSWER_FIELDS}
        body |= {"stream": False, "max_tokens": 1, "n": 1}
        return _leg(body, {"do_remote_decode": True}, call)

    def for_decode(self, call: str, ticket: Json | None) -> bytes:
        return _leg(self.body, ticket or {}, call)

    def for_tokenize(self) -> bytes:
        """Build the body for /tokenize, without media: they would be fetched a third time."""
        body = {name: self.body[name] for name in _TEMPLATE_FIELDS if name in self.body}
        if not self._is_chat:
            return dump_json(body | {"prompt": self.prompts[0]})
        return dump_json(body | {"messages": [_text_of(each) for each in self._messages]})

    @cached_property
    def prompts(self) -> list[Any]:
        """The prompts as they were given. A chat is one."""
        given = self._messages if self._is_chat else self.body.get("prompt")
        is_many = isinstance(given, list) and given and isinstance(given[0], str | list)
        return list(given or ()) if is_many else [given]

    @property
    def choices(self) -> int:
        return len(self.prompts) * (self.number("n") or 1)

    @property
    def token_ids(self) -> list[int] | None:
        """The first prompt's tokens, if it came as token ids."""
        prompt = self.prompts[0]
        if self._is_chat or not isinstance(prompt, list):
            return None
        return [each for each in prompt if type(each) is int and 0 <= each < 1 << 32]

    @property
    def media(self) -> int:
        """The number of its images and clips."""
        return sum(len(_parts(each)) - len(_parts(_text_of(each))) for each in self._messages)

    @property
    def can_split(self) -> bool:
        """Whether a ticket can serve it. A ticket is for one prompt, and brings no logits."""
        scored = any(self.body.get(name) is not None for name in _NEED_LOGITS)
        return len(self.prompts) == 1 and not (scored or any(map(self.body.get, _NO_PLAIN_PROMPT)))

    def number(self, name: str) -> int:
        """Read a count as vLLM does, which also takes 2.0 and "2". Anything else gives 0."""
        try:
            return max(int(float(self.body[name])), 0)
        except (KeyError, TypeError, ValueError, OverflowError):
            return 0

    def text(self, name: str) -> str:
        return value if isinstance(value := self.body.get(name), str) else ""

    @property
    def _is_chat(self) -> bool:
        return "/chat/" in self.path

    @property
    def _messages(self) -> list[Any]:
        messages = self.body.get("messages")
        return messages if self._is_chat and isinstance(messages, list) else []


class RequestEstimator:
    """Finds out enough of a request to choose its workers.

    A decode worker tokenizes, since only vLLM knows the template and the tokenizer in use.
    """

    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self._fleet, self._settings = fleet, settings
        self._is_adapter: dict[str, bool] = {}

    async def estimate(self, body: VllmRequest) -> WorkerRequest:
        """Estimate a request. What is not learnt in time counts as tokens that no cache holds."""
        limit = max(worker.info.max_model_len for worker in self._workers() if worker.info)
        tokens, model = body.token_ids, body.text("model")
        text = body.for_tokenize() if tokens is None else b""
        timeout = self._settings.peer_timeout / 4 + len(text) / _BYTES_PER_SECOND
        prefill, decode = (len(self._fleet.ready[role]) for role in ROLES)
        # The tokens matter only if there is a choice to make.
        if max(prefill, decode) > 1 or (prefill and self._settings.min_remote_tokens):
            with suppress(TimeoutError, KVTransferError, WorkerRefusedError, KeyError):
                async with asyncio.timeout(timeout):
                    if model and model not in self._is_adapter:
                        await self.models(body.headers)
                    if tokens is None:
                        worker = self._workers()[0]
                        tokens = (await _ask(worker, "/tokenize", text, body.headers))["tokens"]
        unknown = body.media * _MEDIA_TOKENS + (0 if tokens else len(text) // _BYTES_PER_TOKEN)
        # What is too long for every worker must still reach one, for vLLM to refuse it.
        tokens = [*(tokens or ()), *[secrets.randbits(32)] * min(unknown, limit)][:limit]
        wanted = body.number("max_completion_tokens") or body.number("max_tokens")
        wanted = min(wanted, limit - len(tokens))
        adapter = model if self._is_adapter.get(model) else ""
        prompt = Prompt(tokens, salt=body.text("cache_salt"), adapter=adapter)
        sampling = Sampling(max_tokens=wanted) if wanted else None
        return WorkerRequest(REQUEST_ID.get(), prompt, sampling)

    async def models(self, headers: Mapping[str, str]) -> Json:
        """Fetch vLLM's own list of models, with its `--served-model-name` and its adapters."""
        for worker in self._workers():
            try:
                listed = await _ask(worker, "/v1/models", None, headers)
            except KVTransferError as error:
                failure = error
            else:
                self._is_adapter = {card["id"]: bool(card.get("parent")) for card in listed["data"]}
                return listed
        raise failure

    def _workers(self) -> list[RemoteWorker]:
        """Return the ready decode workers, starting at a random one."""
        if not (ready := self._fleet.ready["decode"]):
            raise PeerUnavailableError("no decode worker is ready")
        first = secrets.randbelow(len(ready))
        return ready[first:] + ready[:first]


async def _ask(
    worker: RemoteWorker, path: str, body: bytes | None, headers: Mapping[str, str]
) -> Json:
    with Reservation(worker, requests=0):
        return await client_of(worker).fetch(path, body, headers)


def _parts(message: object) -> list[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list) else []


def _text_of(message: Any) -> Any:
    if not (parts := _parts(message)):
        return message
    kept = [part for part in parts if not isinstance(part, dict) or "text" in part]
    return message | {"content": kept}


def _leg(body: Json, params: Json, call: str) -> bytes:
    # Never empty, so it also displaces what a client slipped into `vllm_xargs`.
    return dump_json(without_peers(body) | {"kv_transfer_params": params | {CALL_FIELD: call}})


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
