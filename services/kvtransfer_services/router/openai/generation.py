"""Checks a request's prompts for embedded workers, and dispatches them side by side."""

import asyncio
import secrets
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from kvtransfer import PeerUnavailableError, Prompt, Sampling, Step
from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.router.backends.base import PROMPTS_AT_ONCE, WorkerRequest
from kvtransfer_services.router.backends.embedded import EmbeddedBackend
from kvtransfer_services.router.dispatch import Dispatcher
from kvtransfer_services.router.http import limits
from kvtransfer_services.router.http.responses import Emit, FieldError
from kvtransfer_services.router.openai.replies import ChoiceWriter, Delta, ReplyBuilder
from kvtransfer_services.router.openai.schema import GenerationRequest, check_choices
from kvtransfer_services.router.openai.tokenizer import Tokenizer, TooLongError
from kvtransfer_services.router.scheduling.admission import GroupAffinity

Builder = Callable[[str, Tokenizer, GenerationRequest, list[WorkerRequest]], ReplyBuilder]
_Body = TypeVar("_Body")
_Result = TypeVar("_Result")

_UNSENT_DELTAS = 64
"""Beyond so many, a request reads nothing more from its workers until its client has read."""
_QUICK_CHARACTERS = 8192
"""A longer text is tokenized on a thread, so that it stalls no stream."""
_LONG_CHARACTERS = 1 << 18
"""Longer texts take turns, which bounds their memory and keeps no shorter one waiting."""
# Not asyncio's own threads, which the lookups of workers' names need.
_SHORT_TEXTS, _LONG_TEXTS = ThreadPoolExecutor(4), ThreadPoolExecutor(1)
_TASKS: set[asyncio.Task[None]] = set()
"""The running dispatches, which may outlive their answer. asyncio holds them only weakly."""


@dataclass
class Generation:
    """Answers one request to embedded workers, for which the router reads and writes the text."""

    dispatcher: Dispatcher
    tokenizer: Tokenizer
    body: GenerationRequest
    builder: Builder

    async def answer(self, emit: Emit) -> None:
        requests, affinity = await self._requests(), GroupAffinity()
        try:
            await self._run(requests, affinity, emit)
        except PeerUnavailableError:
            ready = self.dispatcher.fleet.ready["decode"]
            if self.body.stream or not ready or affinity.among(ready):
                raise
            # Their group is gone. Nothing was sent, so another group can start over.
            await self._run(requests, GroupAffinity(has_entered=True), emit)

    async def _requests(self) -> list[WorkerRequest]:
        """Tokenize and check every prompt before any runs, while a status can still be sent."""
        body, limit = self.body, self.dispatcher.fleet.max_model_len
        check_ids(self.tokenizer, "stop_token_ids", body.stop_token_ids)
        check_ids(self.tokenizer, "logit_bias", map(int, body.logit_bias))
        check_choices(len(body.prompts), body.n)
        tokenize = partial(_tokenize, self.tokenizer, limit=limit)
        prompts = await off_loop(body, body.characters, tokenize)
        return [_request(body, index, tokens, limit) for index, tokens in enumerate(prompts)]

    async def _run(
        self, requests: list[WorkerRequest], affinity: GroupAffinity, emit: Emit
    ) -> None:
        """Dispatch the prompts, and emit the reply as it comes. An error cancels every choice."""
        reply = self.builder(self.dispatcher.settings.names[0], self.tokenizer, self.body, requests)
        results: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        waiting, has_room = enumerate(requests), asyncio.Event()
        has_room.set()
        is_new = not affinity.has_entered

        def put(delta: Delta) -> None:
            results.put_nowait(delta)
            if results.qsize() >= _UNSENT_DELTAS:
                has_room.clear()

        async def work() -> None:
            try:
                for index, request in waiting:
                    backend = self._backend(index, request, put, has_room)
                    await self.dispatcher.dispatch(backend, affinity, is_first=is_new and not index)
            except Exception as error:
                results.put_nowait(error)

        tasks = [asyncio.create_task(work()) for _ in requests[:PROMPTS_AT_ONCE]]
        for task in tasks:
            _TASKS.add(task)
            task.add_done_callback(_TASKS.discard)
        try:
            while reply.unfinished:
                if isinstance(result := await results.get(), Exception):
                    raise result
                if results.empty():
                    has_room.set()
                if part := reply.add(result):
                    await emit(part)
        finally:
            # A finished call is read to its end: only then has the worker room for another.
            for task in tasks if reply.unfinished else ():
                task.cancel()

    def _backend(
        self,
        index: int,
        request: WorkerRequest,
        put: Callable[[Delta], None],
        has_room: asyncio.Event,
    ) -> EmbeddedBackend:
        """Make the backend of one prompt, whose steps become deltas."""
        body, tokens = self.body, request.prompt.tokens
        choices = range(index * body.n, (index + 1) * body.n)
        writers = [ChoiceWriter(self.tokenizer, body, choice, tokens) for choice in choices]

        def on_step(step: Step) -> bool:
            put(delta := writers[step.sample].write(step))
            if request.sampling is None:  # With nothing generated, the samples are all alike.
                for writer in writers[1:]:
                    put(writer.write(replace(step, handoff=None)))
            return delta.finish_reason is not None

        return EmbeddedBackend(request, on_step, has_room, self.dispatcher.settings)


async def off_loop(body: _Body, size: int, work: Callable[[_Body], _Result]) -> _Result:
    """Tokenize a body of so many characters, or detokenize one. A long one stalls no stream."""
    if size <= _QUICK_CHARACTERS:
        return work(body)
    threads = _LONG_TEXTS if size > _LONG_CHARACTERS else _SHORT_TEXTS
    # A cancelled job stays in line, where it must not keep its text.
    return await asyncio.wrap_future(threads.submit(work, weakref.proxy(body)))


def _request(body: GenerationRequest, index: int, tokens: list[int], limit: int) -> WorkerRequest:
    """Say what the workers must do for one of the body's prompts."""
    name, prompt = f"{REQUEST_ID.get()}-{index}", Prompt(tokens, salt=body.cache_salt)
    # Two fields can ask for the prompt's logprobs.
    asked = (body.prompt_logprobs, body.num_logprobs if body.echo else None)
    prompt_logprobs = max((count for count in asked if count is not None), default=None)
    if body.token_limit == 0:
        return WorkerRequest(name, prompt, None, 1, prompt_logprobs)
    default = max(body.DEFAULT_MAX_TOKENS or limit, body.min_tokens)
    sampling = Sampling(
        max_tokens=body.token_limit or min(default, limit - len(tokens)),
        min_tokens=body.min_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        # A worker would draw a seed too, but one that took over could not know it.
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        ignore_eos=body.ignore_eos,
        stop_token_ids=body.stop_token_ids,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        logprobs=body.num_logprobs,
    )
    return WorkerRequest(name, prompt, sampling, body.n, prompt_logprobs)


def _tokenize(tokenizer: Tokenizer, body: GenerationRequest, limit: int) -> list[list[int]]:
    """Tokenize the prompts, and check that each fits with its answer in `limit` tokens."""
    field, prompts, room = body.PROMPT_FIELD, [], limits.MAX_VALUES
    copies = body.n if body.echo or body.prompt_logprobs is not None else 1
    wanted = max(body.min_tokens, 1) if body.token_limit is None else body.token_limit
    if wanted < body.min_tokens:
        message = f"min_tokens is {body.min_tokens}, but max_tokens is {wanted}"
        raise FieldError("min_tokens", message)
    try:
        for tokens in body.tokenize(tokenizer, limit):
            if not tokens:
                raise FieldError(field, "the prompt is empty; it needs one or more tokens")
            check_ids(tokenizer, field, tokens)
            if len(tokens) + wanted > limit:
                raise TooLongError(f"{len(tokens)} tokens and the answer needs room for {wanted}")
            if (room := room - len(tokens) * copies) < 0:
                raise FieldError(
                    field,
                    f"a request's prompts may have {limits.MAX_VALUES} tokens, counted n times if "
                    "each sample repeats them; send fewer at a time",
                )
            prompts.append(tokens)
    except TooLongError as size:
        raise FieldError(
            field,
            f"the prompt has {str(size) or f'more than {limit} tokens'}, but the maximum context "
            f"length (max_model_len) is {limit}; shorten the prompt or lower max_tokens",
            "context_length_exceeded",
        ) from None
    return prompts


def check_ids(tokenizer: Tokenizer, field: str, tokens: Iterable[int]) -> None:
    if (largest := max(tokens, default=0)) >= (size := tokenizer.vocab_size):
        raise FieldError(field, f"{field} has token id {largest}; ids must be below {size}")
