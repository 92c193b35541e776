"""Tracks which prefixes a worker's cache holds, in bounded memory. Pure.

The index is only a hint. A worker looks its own cache up, so a wrong entry costs time and never
a token.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from kvtransfer.client.values import short_key
from kvtransfer.keys import Prompt, block_keys, root_key

CAPACITY = 1 << 14
"""The most keys that are kept for one worker."""


class KeySpace(NamedTuple):
    """What a block's key depends on besides its prompt. Workers that agree on it share keys."""

    model: str
    dtype: str
    block_size: int


class Chain:
    """The keys of a prompt's whole blocks, first to last."""

    def __init__(self, keys: Sequence[int], block_size: int) -> None:
        self.keys, self._block_size = keys, block_size
        self._sampled: dict[int, tuple[list[int], list[int]]] = {}

    def sampled(self, stride: int) -> tuple[list[int], list[int]]:
        """Return the keys that `stride` divides, last first, and the tokens up to each; then 0."""
        if stride not in self._sampled:
            keys, size = self.keys, self._block_size
            kept = [at for at in reversed(range(len(keys))) if not keys[at] % stride]
            covered = [(at + 1) * size for at in kept] + [0]
            self._sampled[stride] = [keys[at] for at in kept], covered
        return self._sampled[stride]


class Chains(dict[KeySpace, Chain]):
    """A prompt's chain in each key space, hashed when it is first asked for."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._last: dict[KeySpace, bytes] = {}

    def __missing__(self, space: KeySpace) -> Chain:
        root = root_key(space.model, space.dtype, self._prompt)
        keys = block_keys(root, self._prompt.tokens, space.block_size)
        self._last[space] = keys[-1] if keys else root
        self[space] = chain = Chain(list(map(short_key, keys)), space.block_size)
        return chain

    def continued(self, space: KeySpace, tokens: Sequence[int]) -> Chain:
        """Return the chain of the prompt and further tokens, without hashing it all again."""
        known, size = self[space].keys, space.block_size
        rest = [*self._prompt.tokens[len(known) * size :], *tokens]
        return Chain([*known, *map(short_key, block_keys(self._last[space], rest, size))], size)


class PrefixIndex:
    """The keys in one worker's cache. Of a large cache, it keeps those that `stride` divides.

    Keys are hashes, so those fall evenly along every prompt. A full index thus loses precision,
    about `stride` blocks of each match, where one that evicted would lose whole prompts.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity, self._stride = capacity, 1
        self._held: set[int] = set()
        self._expected = Counter[int]()

    def __len__(self) -> int:
        return len(self._held)

    def update(self, stored: Iterable[int] = (), evicted: Iterable[int] = ()) -> None:
        self._held.difference_update(evicted)
        self._held.update(key for key in stored if not key % self._stride)
        while len(self._held) > self._capacity:
            self._stride *= 2
            self._held = {key for key in self._held if not key % self._stride}

    def expect(self, chain: Chain) -> Callable[[], None]:
        """Count a prompt as held before the worker says so, until the result is called."""
        keys, _ = chain.sampled(self._stride)
        self._expected.update(keys)
        return partial(self._forget, keys)

    def _forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            if others := self._expected.pop(key) - 1:
                self._expected[key] = others

    def match(self, chain: Chain) -> int:
        """Count the tokens of a prompt that are held."""
        keys, covered = chain.sampled(self._stride)
        # A cache evicts a prompt from its end, so the last key that it holds can be bisected.
        found = bisect_left(keys, True, key=self._held.__contains__)
        if self._expected:
            found = bisect_left(keys, True, 0, found, key=self._expected.__contains__)
        return covered[found]
