"""Finds the longest stored prefix from which an engine can resume. It is pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from kvtransfer.layout.canonical import ENTRY_TOKENS, Entry, EntryFormat

Has = Callable[[Sequence[Entry]], list[bool]]


@dataclass(frozen=True)
class Prefix:
    """A prompt's first spans in one format."""

    form: EntryFormat
    keys: Sequence[bytes]

    @property
    def tokens(self) -> int:
        return len(self.keys) * ENTRY_TOKENS

    @cached_property
    def spans(self) -> list[list[Entry]]:
        """The entries that resuming after it takes, by span. Each comes after its parent."""
        spans: list[list[Entry]] = [[] for _ in self.keys]
        checkpoint = self.form.checkpoint(self.keys, len(self.keys))
        for entry in chain(self.form.entries(self.keys), checkpoint):
            spans[entry.span].append(entry)
        return spans

    @cached_property
    def entries(self) -> list[Entry]:
        return [*chain.from_iterable(self.spans)]


def find(form: EntryFormat, keys: Sequence[bytes], has: Has) -> tuple[Prefix, int]:
    """Return the longest prefix that can be had, and the tokens that lack at most a checkpoint."""
    entries = form.entries(keys)
    gaps = (entry.span for entry, found in zip(entries, has(entries), strict=True) if not found)
    shared = next(gaps, len(keys))
    longest = Prefix(form, keys[: _last_checkpoint(form, keys[:shared], has)])
    if form.unwindowed:
        other, _ = find(form.unwindowed, keys, has)
        longest = max(longest, other, key=lambda prefix: prefix.tokens)
    return longest, shared * ENTRY_TOKENS if entries else 0


def _last_checkpoint(form: EntryFormat, keys: Sequence[bytes], has: Has) -> int:
    """Count the spans before the last whole checkpoint. One entry of each rules most out."""
    if not form.has_checkpoints:
        return len(keys)
    firsts = {n: next(form.checkpoint(keys, n), None) for n in range(len(keys), 0, -1)}
    probes = [*{entry.key: entry for entry in firsts.values() if entry}.values()]
    found = {entry.key for entry, is_found in zip(probes, has(probes), strict=True) if is_found}
    likely = (n for n, first in firsts.items() if not first or first.key in found)
    return next((n for n in likely if all(has([*form.checkpoint(keys, n)]))), 0)
