"""Turns a choice's tokens into text as they come, without ever taking text back."""

from collections.abc import Sequence
from functools import partial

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
