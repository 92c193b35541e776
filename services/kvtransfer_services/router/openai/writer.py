"""Turns one choice's steps into what a client is shown of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from kvtransfer.client import Logprobs, Step
from kvtransfer_services.router.openai.detokenizer import Detokenizer, StopScanner
from kvtransfer_services.router.openai.schema import GenerationRequest
from kvtransfer_services.router.openai.tokenizer import Tokenizer


class Scored(NamedTuple):
    token: int
    offset: int
    """Where it begins in the choice's text, in characters."""
    logprobs: Logprobs | None
    """None for a prompt's first token, which follows from nothing."""


@dataclass(frozen=True)
class Delta:
    """What a choice gained. Its last delta has a finish reason."""

    index: int
    text: str
    tokens: Sequence[int]
    finish_reason: str | None
    scored: Sequence[Scored]
    step: Step


class Writer:
    def __init__(
        self, tokenizer: Tokenizer, request: GenerationRequest, index: int, prompt: Sequence[int]
    ) -> None:
        self._tokenizer, self._request = tokenizer, request
        self._index, self._prompt = index, prompt
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._scanner = StopScanner(request.stop)
        self._count = self._offset = 0

    def write(self, step: Step) -> Delta:
        scanner, taken = self._scanner, 0
        text, scored = self._echo(step) if self._request.echoes and not self._count else ("", [])
        for token in step.tokens:
            if step.logprobs:
                scored.append(Scored(token, self._offset, step.logprobs[taken]))
            taken += 1
            self._count += 1
            # The token that stopped the worker is counted, but like a stop string it is not shown.
            if step.finish_reason == "stop" and taken == len(step.tokens):
                break
            self._offset += len(piece := self._detokenizer.add(token))
            text += scanner.add(piece, may_stop=self._count > self._request.min_tokens)
            if scanner.stopped:
                break
        if step.finish_reason and not scanner.stopped:
            text += scanner.add(self._detokenizer.rest()) + scanner.held
        reason = "stop" if scanner.stopped else step.finish_reason
        return Delta(self._index, text, step.tokens[:taken], reason, scored, step)

    def _echo(self, step: Step) -> tuple[str, list[Scored]]:
        """The prompt as it was given, and with logprobs its tokens."""
        given, tokenizer = self._request.prompts[self._index // self._request.n], self._tokenizer
        text = given if isinstance(given, str) else tokenizer.decode(self._prompt, special=True)
        self._offset = len(text)
        if self._request.scores is None:
            return text, []
        if isinstance(given, str):
            offsets = tokenizer.offsets(given)
        else:
            spelled = map(Detokenizer(tokenizer, (), special=True).add, self._prompt[:-1])
            offsets = list(accumulate(map(len, spelled), initial=0))
        return text, list(map(Scored, self._prompt, offsets, [None, *step.prompt_logprobs]))
