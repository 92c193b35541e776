"""A request as an order, for the sake of choosing its workers. No worker ever sees that order."""

import asyncio
import secrets
from collections.abc import Mapping
from contextlib import suppress

from kvtransfer.client import Sampling
from kvtransfer.errors import KVTransferError, PeerUnavailableError
from kvtransfer.keys import Prompt
from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.router.backends.vllm.client import VllmClient
from kvtransfer_services.router.backends.vllm.reply import whole
from kvtransfer_services.router.backends.vllm.request import Asked
from kvtransfer_services.router.choice import Chooser
from kvtransfer_services.router.fleet.worker import Claim, Worker
from kvtransfer_services.router.http.errors import Refusal
from kvtransfer_services.router.http.responses import Json
from kvtransfer_services.router.scheduling.request import Order

_MEDIA_TOKENS = 512
_BYTES_PER_TOKEN = 4
_BYTES_PER_SECOND = 1e6
"""Tokenizers are several times faster."""


def client_of(worker: Worker) -> VllmClient:
    assert isinstance(worker.client, VllmClient)
    return worker.client


class Hints:
    """A decode worker tokenizes, since only vLLM knows the template and the tokenizer in use."""

    def __init__(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self._is_adapter: dict[str, bool] = {}

    async def order(self, asked: Asked) -> Order:
        """What cannot be learnt in time is guessed, as tokens that no cache holds."""
        limit = max(worker.info.max_model_len for worker in self._workers() if worker.info)
        tokens, model = asked.token_ids, asked.text("model")
        text = asked.for_tokenize() if tokens is None else b""
        patience = self._chooser.settings.peer_timeout / 4 + len(text) / _BYTES_PER_SECOND
        if self._chooser.has_choice:
            with suppress(TimeoutError, KVTransferError, Refusal, KeyError):
                async with asyncio.timeout(patience):
                    if model and model not in self._is_adapter:
                        await self.models(asked.headers)
                    if tokens is None:
                        worker = self._workers()[0]
                        tokens = (await _ask(worker, "/tokenize", text, asked.headers))["tokens"]
        unknown = asked.media * _MEDIA_TOKENS + (0 if tokens else len(text) // _BYTES_PER_TOKEN)
        # What is too long for every worker must still reach one, for vLLM to refuse it.
        tokens = [*(tokens or ()), *[secrets.randbits(32)] * min(unknown, limit)][:limit]
        wanted = asked.number("max_completion_tokens") or asked.number("max_tokens")
        wanted = min(wanted, limit - len(tokens))
        prompt = Prompt(
            tokens,
            salt=asked.text("cache_salt"),
            adapter=model * self._is_adapter.get(model, False),
        )
        sampling = Sampling(max_tokens=wanted) if wanted else None
        return Order(REQUEST_ID.get(), prompt, sampling)

    async def models(self, headers: Mapping[str, str]) -> Json:
        """vLLM's own list, with its `--served-model-name` and its adapters."""
        *others, last = self._workers()
        for worker in others:
            with suppress(KVTransferError):
                return await self._models(worker, headers)
        return await self._models(last, headers)

    async def _models(self, worker: Worker, headers: Mapping[str, str]) -> Json:
        listed = await _ask(worker, "/v1/models", None, headers)
        self._is_adapter = {card["id"]: bool(card.get("parent")) for card in listed["data"]}
        return listed

    def _workers(self) -> list[Worker]:
        """Any may come first."""
        if not (ready := self._chooser.fleet.ready["decode"]):
            raise PeerUnavailableError("no decode worker is ready")
        first = secrets.randbelow(len(ready))
        return ready[first:] + ready[:first]


async def _ask(worker: Worker, path: str, body: bytes | None, headers: Mapping[str, str]) -> Json:
    with Claim(worker, 0, seats=0):
        async with client_of(worker).send(path, body, headers) as reply:
            return await whole(reply)
