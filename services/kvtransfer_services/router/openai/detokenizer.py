"""Turns a choice's tokens into text as they come, without ever taking text back."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from kvtransfer.client import Logprobs, Step
from kvtransfer_services.router.openai.schema import GenerationRequest
from kvtransfer_services.router.openai.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4
"""The most UTF-8 bytes, and so the most tokens, that one character takes."""
_MOST_PENDING = 4 * _LONGEST_CHARACTER


class Detokenizer:
    """Decodes each token behind those before it, since it may be part of a character, and some
    tokenizers drop a text's first space. Special tokens have no text, unless `special` is set.

    tokenizers' `DecodeStream` raises on a broken character, or repeats the prompt: see the tests.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], special: bool = False) -> None:
        self._decode = partial(tokenizer.decode, special=special)
        self._hidden = frozenset() if special else tokenizer.special
        self._context = list(prompt[-_LONGEST_CHARACTER:])
        self._pending: list[int] = []
        if self._decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._shown = len(self._decode(self._context))
        """How many characters of the context and the pending tokens were given before."""

    def add(self, token: int) -> str:
        """Return the text that this token completes."""
        if token in self._hidden:
            return ""
        self._pending.append(token)
        text = self.rest()
        if text and not text.endswith(_UNFINISHED):
            self._context, self._pending = self._pending, []
            self._shown = len(self._decode(self._context))
            return text
        if len(self._pending) < _MOST_PENDING:
            return ""
        # Only the last character can still be finished. Holding all would cost ever more.
        self._context, self._pending = [], self._pending[-_LONGEST_CHARACTER:]
        self._shown = len(self._decode(self._pending)) - bool(text)
        return text[:-1]

    def rest(self) -> str:
        """Return the text that is still held back."""
        return self._decode(self._context + self._pending)[self._shown :]


class StopScanner:
    """Ends a text before its first stop string. Holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """Return the text that is now known to come before any stop."""
        if not self._stops:
            return text
        text = self.held + text
        if may_stop and (start := self._first_stop(text)) is not None:
            self.held, self.stopped = "", True
            return text[:start]
        safe = next((at for at in range(len(text)) if self._may_begin(text[at:])), len(text))
        self.held = text[safe:]
        return text[:safe]

    def _first_stop(self, text: str) -> int | None:
        """Find the start of the stop that ends first, so token boundaries make no difference."""
        # A stop that lies wholly in the held text came too early to count.
        starts = ((text.find(s, max(len(self.held) - len(s) + 1, 0)), s) for s in self._stops)
        found = [(start + len(stop), start) for start, stop in starts if start >= 0]
        return min(found)[1] if found else None

    def _may_begin(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)


class ScoredToken(NamedTuple):
    """A token with its logprobs."""

    token: int
    offset: int
    """Where it begins in the choice's text, in characters."""
    logprobs: Logprobs | None
    """None for a prompt's first token, which follows from nothing."""


class Delta(NamedTuple):
    """What a choice gained in one step. Its last delta has a finish reason."""

    choice: int
    text: str
    tokens: Sequence[int]
    finish_reason: str | None
    scored: Sequence[ScoredToken]
    step: Step


class ChoiceWriter:
    """Turns the steps of one choice into what the client is shown of them."""

    def __init__(
        self, tokenizer: Tokenizer, body: GenerationRequest, index: int, prompt: Sequence[int]
    ) -> None:
        self._tokenizer, self._body = tokenizer, body
        self._index, self._prompt = index, prompt
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._scanner = StopScanner(body.stop)
        self._count = self._offset = 0

    def write(self, step: Step) -> Delta:
        scanner, taken = self._scanner, 0
        text, scored = self._echo(step) if self._body.echoes and not self._count else ("", [])
        for token in step.tokens:
            if step.logprobs:
                scored.append(ScoredToken(token, self._offset, step.logprobs[taken]))
            taken += 1
            self._count += 1
            # The token that stopped the worker is counted, but like a stop string it is not shown.
            if step.finish_reason == "stop" and taken == len(step.tokens):
                break
            self._offset += len(piece := self._detokenizer.add(token))
            text += scanner.add(piece, may_stop=self._count > self._body.min_tokens)
            if scanner.stopped:
                break
        if step.finish_reason and not scanner.stopped:
            text += scanner.add(self._detokenizer.rest()) + scanner.held
        reason = "stop" if scanner.stopped else step.finish_reason
        return Delta(self._index, text, step.tokens[:taken], reason, scored, step)

    def _echo(self, step: Step) -> tuple[str, list[ScoredToken]]:
        """Return the prompt as it was given, and its tokens if logprobs were asked for."""
        given, tokenizer = self._body.prompts[self._index // self._body.n], self._tokenizer
        text = given if isinstance(given, str) else tokenizer.decode(self._prompt, special=True)
        self._offset = len(text)
        if self._body.num_logprobs is None:
            return text, []
        if isinstance(given, str):
            offsets = tokenizer.offsets(given)
        else:
            spelled = map(Detokenizer(tokenizer, (), special=True).add, self._prompt[:-1])
            offsets = list(accumulate(map(len, spelled), initial=0))
        return text, list(map(ScoredToken, self._prompt, offsets, [None, *step.prompt_logprobs]))
