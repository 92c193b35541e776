"""Checks a request's prompts, and runs them side by side."""

import asyncio
import secrets
import weakref
from collections.abc import AsyncGenerator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from kvtransfer.client import Step
from kvtransfer.errors import PeerUnavailableError
from kvtransfer.keys import Prompt
from kvtransfer_services.router.choice import Chooser
from kvtransfer_services.router.dispatch import Sink, dispatch
from kvtransfer_services.router.fleet.groups import Affinity
from kvtransfer_services.router.http import limits
from kvtransfer_services.router.http.errors import FieldError
from kvtransfer_services.router.openai.schema import GenerationRequest
from kvtransfer_services.router.openai.tokenizer import Tokenizer, TooLong
from kvtransfer_services.router.openai.writer import Delta, Writer
from kvtransfer_services.router.scheduling.request import Order

PROMPTS_AT_ONCE = 64
"""Bounds the calls that one request with many prompts holds open on the workers."""
_QUICK_CHARACTERS = 8192
"""A longer text is tokenized on a thread, so that it stalls no stream."""
_LONG_CHARACTERS = 1 << 18
"""Longer texts take turns, which bounds their memory and keeps no shorter one waiting."""
# Not asyncio's own threads, which the lookups of workers' names need.
_SHORT_TEXTS, _LONG_TEXTS = ThreadPoolExecutor(4), ThreadPoolExecutor(1)


@dataclass(frozen=True)
class Generator:
    tokenizer: Tokenizer
    chooser: Chooser
    _running: set[asyncio.Task[None]] = field(default_factory=set)

    async def orders(self, request: GenerationRequest, request_id: str) -> list[Order]:
        """Checks every prompt before any runs, while a status can still be sent."""
        limit = self.chooser.fleet.max_model_len
        self._check_ids("stop_token_ids", request.stop_token_ids)
        self._check_ids("logit_bias", map(int, request.logit_bias))
        limits.check_choices(len(request.prompts), request.n)
        if (characters := request.characters) > _QUICK_CHARACTERS:
            threads = _LONG_TEXTS if characters > _LONG_CHARACTERS else _SHORT_TEXTS
            # A cancelled job stays in line, where it must not keep its text.
            job = threads.submit(self._tokenize, weakref.proxy(request), limit)
            prompts = await asyncio.wrap_future(job)
        else:
            prompts = self._tokenize(request, limit)
        orders = []
        for index, tokens in enumerate(prompts):
            # A worker would draw a seed too, but one that took over could not know it.
            seed = secrets.randbits(63) if request.seed is None else request.seed
            sampling = request.sampling(limit - len(tokens), seed)
            prompt, n = Prompt(tokens, salt=request.cache_salt), request.n if sampling else 1
            orders.append(
                Order(f"{request_id}-{index}", prompt, sampling, n, request.prompt_scores)
            )
        return orders

    def _tokenize(self, request: GenerationRequest, limit: int) -> list[list[int]]:
        prompts, room = [], limits.MAX_VALUES
        copies = request.n if request.echoes or request.prompt_logprobs is not None else 1
        try:
            for tokens in request.tokenize(self.tokenizer, limit):
                self._check(request, tokens, limit)
                prompts.append(tokens)
                if (room := room - len(tokens) * copies) < 0:
                    raise FieldError(
                        request.PROMPT_FIELD,
                        f"a request's prompts may have {limits.MAX_VALUES} tokens, counted n "
                        "times if each sample repeats them; send fewer at a time",
                    )
        except TooLong:
            raise _too_long(request, f"more than {limit} tokens", limit) from None
        return prompts

    def _check_ids(self, name: str, tokens: Iterable[int]) -> None:
        if (largest := max(tokens, default=0)) >= (size := self.tokenizer.vocab_size):
            raise FieldError(name, f"{name} has token id {largest}; ids must be below {size}")

    def _check(self, request: GenerationRequest, tokens: Sequence[int], limit: int) -> None:
        name = request.PROMPT_FIELD
        if not tokens:
            raise FieldError(name, "the prompt is empty; it needs one or more tokens")
        self._check_ids(name, tokens)
        wanted = max(request.min_tokens, 1) if request.token_limit is None else request.token_limit
        if wanted < request.min_tokens:
            raise FieldError(
                "min_tokens", f"min_tokens is {request.min_tokens}, but max_tokens is {wanted}"
            )
        if len(tokens) + wanted > limit:
            size = f"{len(tokens)} tokens and the answer needs room for {wanted}"
            raise _too_long(request, size, limit)

    async def whole(self, request: GenerationRequest, orders: Sequence[Order]) -> list[Delta]:
        """All deltas at once. None was sent, so if their group is gone another can start over."""
        affinity = Affinity()
        try:
            return [delta async for delta in self.run(request, orders, affinity)]
        except PeerUnavailableError:
            ready = self.chooser.fleet.ready["decode"]
            if not ready or affinity.among(ready):
                raise
        return [delta async for delta in self.run(request, orders, Affinity(), is_new=False)]

    async def run(
        self,
        request: GenerationRequest,
        orders: Sequence[Order],
        affinity: Affinity,
        *,
        is_new: bool = True,
    ) -> AsyncGenerator[Delta, None]:
        """The deltas of all choices as they come. An error, or closing it, cancels every choice."""
        results: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        waiting = enumerate(orders)

        async def work() -> None:
            try:
                for index, order in waiting:
                    sink = self._sink(request, index, order, results)
                    await dispatch(self.chooser, order, sink, affinity, is_new=is_new and not index)
            except Exception as error:
                results.put_nowait(error)

        tasks = [asyncio.create_task(work()) for _ in orders[:PROMPTS_AT_ONCE]]
        for task in tasks:
            self._running.add(task)
            task.add_done_callback(self._running.discard)
        unfinished = len(orders) * request.n
        try:
            while unfinished:
                result = await results.get()
                if isinstance(result, Exception):
                    raise result
                unfinished -= result.finish_reason is not None
                yield result
        finally:
            # A finished call is read to its end: only then has the worker freed its seat.
            for task in tasks if unfinished else ():
                task.cancel()

    def _sink(
        self,
        request: GenerationRequest,
        index: int,
        order: Order,
        results: asyncio.Queue[Delta | Exception],
    ) -> Sink:
        writers = [
            Writer(self.tokenizer, request, index * request.n + sample, order.prompt.tokens)
            for sample in range(request.n)
        ]

        def sink(step: Step) -> bool:
            results.put_nowait(delta := writers[step.sample].write(step))
            if order.sampling is None:  # With nothing generated, the samples are all alike.
                for writer in writers[1:]:
                    results.put_nowait(writer.write(replace(step, handoff=None)))
            return delta.finish_reason is not None

        return sink


def _too_long(request: GenerationRequest, size: str, limit: int) -> FieldError:
    return FieldError(
        request.PROMPT_FIELD,
        f"the prompt has {size}, but the maximum context length (max_model_len) is {limit}; "
        "shorten the prompt or lower max_tokens",
        "context_length_exceeded",
    )
