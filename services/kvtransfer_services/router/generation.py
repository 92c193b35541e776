"""Runs a request's choices side by side, and turns their tokens into text."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from kvtransfer.client import Handoff, Sampling, Step
from kvtransfer.errors import PeerUnavailableError
from kvtransfer.keys import Prompt
from kvtransfer_services.router.detokenizer import Detokenizer, StopScanner
from kvtransfer_services.router.dispatch import Dispatcher
from kvtransfer_services.router.errors import FieldError
from kvtransfer_services.router.schema import GenerationRequest
from kvtransfer_services.router.tokenizer import Tokenizer

CHOICES_AT_ONCE = 64
"""Bounds the calls that one request with many prompts holds open on the workers."""


@dataclass(frozen=True)
class Choice:
    """One sample of one prompt."""

    index: int
    prompt: Prompt
    sampling: Sampling
    stops: Sequence[str]


@dataclass(frozen=True)
class Delta:
    """What a choice gained. Its first delta has the handoff, and its last a finish reason."""

    index: int
    text: str
    tokens: tuple[int, ...]
    finish_reason: str | None
    handoff: Handoff | None


@dataclass(frozen=True)
class Generator:
    tokenizer: Tokenizer
    dispatcher: Dispatcher

    async def choices(self, request: GenerationRequest) -> list[Choice]:
        """Checks every prompt before any runs, while a status can still be sent."""
        limit = self.dispatcher.fleet.max_model_len
        choices: list[Choice] = []
        for tokens in await asyncio.to_thread(request.tokenize, self.tokenizer):
            self._check(request, tokens, limit)
            prompt = Prompt(tokens, salt=request.cache_salt)
            sampling = request.sampling(room=limit - len(tokens))
            for sample in range(request.n):
                sampling = replace(sampling, sample=sample)
                choices.append(Choice(len(choices), prompt, sampling, request.stop))
        return choices

    def _check(self, request: GenerationRequest, tokens: Sequence[int], limit: int) -> None:
        field, vocab_size = request.PROMPT_FIELD, self.tokenizer.vocab_size
        if not tokens:
            raise FieldError(field, "the prompt is empty; it needs one or more tokens")
        if max(tokens) >= vocab_size:
            raise FieldError(
                field, f"the prompt has token id {max(tokens)}; ids must be below {vocab_size}"
            )
        wanted = request.token_limit or max(request.min_tokens, 1)
        if len(tokens) + wanted > limit:
            raise FieldError(
                field,
                f"the prompt has {len(tokens)} tokens and the answer needs room for {wanted}, but "
                f"the maximum context length (max_model_len) is {limit}; "
                "shorten the prompt or lower max_tokens",
                "context_length_exceeded",
            )

    async def run(self, choices: Sequence[Choice], request_id: str) -> AsyncGenerator[Delta, None]:
        """The deltas of all choices as they come. An error, or closing it, cancels every choice."""
        results: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        waiting = iter(choices)

        async def work() -> None:
            try:
                for choice in waiting:
                    async with aclosing(self._deltas(choice, request_id)) as deltas:
                        async for delta in deltas:
                            results.put_nowait(delta)
            except Exception as error:
                results.put_nowait(error)

        tasks = [asyncio.create_task(work()) for _ in choices[:CHOICES_AT_ONCE]]
        try:
            unfinished = len(choices)
            while unfinished:
                result = await results.get()
                if isinstance(result, Exception):
                    raise result
                unfinished -= result.finish_reason is not None
                yield result
        finally:
            for task in tasks:
                task.cancel()

    async def _deltas(self, choice: Choice, request_id: str) -> AsyncGenerator[Delta, None]:
        writer = Writer(self.tokenizer, choice)
        name = f"{request_id}-{choice.index}"
        async with aclosing(
            self.dispatcher.generate(choice.prompt, choice.sampling, name)
        ) as steps:
            async for step in steps:
                delta = writer.write(step)
                yield delta
                if delta.finish_reason:
                    return
        raise PeerUnavailableError(f"the decode worker ended {name} without a finish reason")


class Writer:
    """Turns one choice's steps into deltas."""

    def __init__(self, tokenizer: Tokenizer, choice: Choice) -> None:
        self._choice = choice
        self._detokenizer = Detokenizer(tokenizer, choice.prompt.tokens)
        self._scanner = StopScanner(choice.stops)
        self._count = 0

    def write(self, step: Step) -> Delta:
        index, scanner, text = self._choice.index, self._scanner, ""
        # The token that stopped the worker is counted, but like a stop string it is not shown.
        shown = step.tokens[:-1] if step.finish_reason == "stop" else step.tokens
        for taken, token in enumerate(shown, 1):
            self._count += 1
            may_stop = self._count > self._choice.sampling.min_tokens
            text += scanner.add(self._detokenizer.add(token), may_stop=may_stop)
            if scanner.stopped:
                return Delta(index, text, step.tokens[:taken], "stop", step.handoff)
        if step.finish_reason:
            text += scanner.add(self._detokenizer.rest()) + scanner.held
        reason = "stop" if scanner.stopped else step.finish_reason
        return Delta(index, text, step.tokens, reason, step.handoff)
