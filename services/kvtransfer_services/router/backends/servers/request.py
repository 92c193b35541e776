"""A client's request: the body of each leg for vLLM, and our estimate of its prompt.

The engine judges the request, so nothing here refuses a field, however wrong its type.
"""

import asyncio
import random
import secrets
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvtransfer import KVTransferError, PeerUnavailableError, Prompt, Sampling
from kvtransfer.client.values import CALL_FIELD
from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.router.backends.base import WorkerRequest
from kvtransfer_services.router.backends.servers.apis import APIS
from kvtransfer_services.router.backends.servers.client import client_of
from kvtransfer_services.router.fleet.fleet import ROLES, Fleet
from kvtransfer_services.router.fleet.worker import RemoteWorker, Reservation
from kvtransfer_services.router.http.paths import CHAT, COMPLETIONS, RESPONSES
from kvtransfer_services.router.http.responses import Json, WorkerRefusedError, dump_request
from kvtransfer_services.router.settings import RouterSettings

_PEER_FIELDS = (
    *("kv_transfer_params", "ec_transfer_params"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank"),
)
"""These name addresses for a worker to dial, so no client may set one or see one."""
_HOLDERS = ("vllm_xargs", "sampling_params", "extra_args")
"""vLLM looks for those fields in these, too."""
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
_NEED_TEXT = ("truncate_prompt_tokens", "suffix", "return_prompt_text")
_NO_PLAIN_PROMPT = (
    "echo",
    "use_beam_search",
    "prompt_embeds",
    "background",
    "previous_response_id",
)

_MEDIA_TOKENS = 512
_BYTES_PER_TOKEN = 4
_BYTES_PER_SECOND = 1e6
"""The speed that /tokenize is allowed. Tokenizers are several times faster."""


def without_peers(body: Mapping[str, Any]) -> Json:
    kept = {name: value for name, value in body.items() if name not in _PEER_FIELDS}
    for name in _HOLDERS:
        if isinstance(inner := kept.get(name), dict):
            kept[name] = without_peers(inner)
    return kept


@dataclass(frozen=True)
class ServerRequest:
    path: str
    body: Json
    """Without the fields that name peers."""
    headers: Mapping[str, str]

    def for_prefill(self, call: str, params: Json, more: Json) -> bytes:
        """Build prefill's body. It keeps all that may shape the prompt, and asks for one token."""
        body = {name: value for name, value in self.body.items() if name not in _ANSWER_FIELDS}
        body |= {**APIS[self.path].for_prefill, **more}
        return _leg(body, params | {"do_remote_decode": True}, call)

    def for_decode(
        self, call: str, params: Json, tokens: Sequence[int], limit: int, more: Json
    ) -> bytes:
        """Build decode's body. With prefill's `tokens`, decode need not tokenize the prompt again.

        It still does if it needs the text or the media, or must refuse the request for `limit`.
        """
        body, is_text = self.body | more, self.path == CHAT or isinstance(self.prompts[0], str)
        whole = all(self.body.get(name) in (None, False) for name in _NEED_TEXT) and not self.media
        if not (tokens and is_text and whole and len(tokens) + max(self.max_tokens, 1) <= limit):
            return _leg(body, params, call)
        if self.is_chat:
            return _leg(body, params | {"prompt_token_ids": list(tokens)}, call)
        return _leg(body | {"prompt": list(tokens)}, params, call)

    def truncation(self, *limits: int) -> Json:
        """Turn `truncate_prompt_tokens: -1` into a number, so that both legs cut the prompt alike.

        Each would otherwise go by its own `max_tokens` and `max_model_len`.
        """
        is_relative = self.body.get("truncate_prompt_tokens") == -1
        return {"truncate_prompt_tokens": min(limits) - 1} if is_relative else {}

    def for_tokenize(self) -> bytes:
        """Build the body for /tokenize, without media: they would be fetched a third time."""
        body = {name: self._chat[name] for name in _TEMPLATE_FIELDS if name in self._chat}
        if not self.is_chat:
            return dump_request(body | {"prompt": self.prompts[0]})
        return dump_request(body | {"messages": [_text_of(each) for each in self._messages]})

    @cached_property
    def prompts(self) -> list[Any]:
        """The prompts as they were given. A chat is one."""
        if self.is_chat:
            return [self._messages]
        given = self.body.get("prompt")
        is_many = isinstance(given, list) and given and isinstance(given[0], str | list)
        return list(given or ()) if is_many else [given]

    @property
    def choices(self) -> int:
        return len(self.prompts) * (self.number("n") or 1)

    @property
    def max_tokens(self) -> int:
        """The longest answer that it asks for, or 0 if it leaves that to the engine."""
        return next(filter(None, map(self.number, APIS[self.path].limits)), 0)

    @property
    def previous_response(self) -> str:
        return self.text("previous_response_id") if self.path == RESPONSES else ""

    @property
    def can_slice(self) -> bool:
        """Whether its prompts can go in separate requests. These fields may have one for each."""
        return not self.is_chat and not any(map(self.body.get, ("prompt_embeds", "rid")))

    @property
    def token_ids(self) -> list[int] | None:
        """The first prompt's tokens, if it came as token ids. Wrong ones give none."""
        prompt = self.prompts[0]
        if self.is_chat or not isinstance(prompt, list):
            return None
        with suppress(TypeError, OverflowError):
            array("I", prompt)
            return prompt
        return []

    @cached_property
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
    def is_chat(self) -> bool:
        return self.path != COMPLETIONS

    @cached_property
    def _chat(self) -> Json:
        as_chat = APIS[self.path].as_chat
        return self.body | as_chat(self.body) if as_chat else self.body

    @property
    def _messages(self) -> list[Any]:
        messages = self._chat.get("messages")
        return messages if self.is_chat and isinstance(messages, list) else []


class RequestEstimator:
    """Finds out enough of a request to choose its workers.

    A decode worker tokenizes, since only the engine knows the template and the tokenizer in use.
    """

    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self._fleet, self._settings = fleet, settings
        self._is_adapter: dict[str, bool] = {}

    async def estimate(self, body: ServerRequest, holder: RemoteWorker | None) -> WorkerRequest:
        """Estimate a request. What is not learnt in time counts as tokens that no cache holds."""
        workers = [holder] if holder else self.workers()
        limit = max(worker.info.max_model_len for worker in workers if worker.info)
        tokens, model = body.token_ids, body.text("model")
        text = body.for_tokenize() if tokens is None else b""
        timeout = self._settings.peer_timeout / 4 + len(text) / _BYTES_PER_SECOND
        prefill, decode = (len(self._fleet.ready[role]) for role in ROLES)
        # The tokens matter only if there is a choice to make.
        may_be_alone = self._settings.min_remote_tokens and not workers[0].needs_prefill
        if not holder and (max(prefill, decode) > 1 or (prefill and may_be_alone)):
            with suppress(TimeoutError, KVTransferError, WorkerRefusedError, KeyError):
                async with asyncio.timeout(timeout):
                    if model and model not in self._is_adapter:
                        await self.models(body.headers)
                    if tokens is None:
                        worker = self.workers()[0]
                        tokens = (await _ask(worker, "/tokenize", text, body.headers))["tokens"]
        unknown = body.media * _MEDIA_TOKENS + (0 if tokens else len(text) // _BYTES_PER_TOKEN)
        # What is too long for every worker must still reach one, for it to refuse.
        filler = [secrets.randbits(32)] * min(unknown, limit) if unknown else []
        tokens = [*(tokens or ()), *filler][:limit]
        wanted = min(body.max_tokens, limit - len(tokens))
        adapter = model if self._is_adapter.get(model) else ""
        prompt = Prompt(tokens, salt=body.text("cache_salt"), adapter=adapter)
        sampling = Sampling(max_tokens=wanted) if wanted else None
        return WorkerRequest(REQUEST_ID.get(), prompt, sampling)

    async def models(self, headers: Mapping[str, str]) -> Json:
        """Fetch the engine's own list of models, with its served names and its adapters."""
        for worker in self.workers():
            try:
                listed = await _ask(worker, "/v1/models", None, headers)
            except KVTransferError as error:
                failure = error
            else:
                self._is_adapter = {card["id"]: bool(card.get("parent")) for card in listed["data"]}
                return listed
        raise failure

    def workers(self) -> list[RemoteWorker]:
        """Return the ready decode workers, starting at a random one."""
        if not (ready := self._fleet.ready["decode"]):
            raise PeerUnavailableError("no decode worker is ready")
        first = random.randrange(len(ready))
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
    return dump_request(body | {"kv_transfer_params": params | {CALL_FIELD: call}})
