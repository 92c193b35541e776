"""How much of an offer is filled, so that a pull can follow the computation layer by layer."""

import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

EVERY_LAYER = range(sys.maxsize)


class Watermark(NamedTuple):
    """How much is filled: `tokens` tokens in all layers, and `ahead` in those below `layers`."""

    tokens: int = 0
    ahead: int = 0
    layers: int = 0

    def at(self, layer: int) -> int:
        return max(self.tokens, self.ahead if layer < self.layers else 0)

    def raised(self, tokens: int, layers: int | None = None) -> "Watermark":
        """Return it raised. Progress that it cannot express is ignored until all layers have it."""
        if layers is None:
            tokens = max(tokens, self.tokens)
            return self._replace(tokens=tokens) if tokens < self.ahead else Watermark(tokens)
        covers = tokens > self.tokens and tokens >= self.ahead and layers >= self.layers
        return Watermark(self.tokens, tokens, layers) if covers else self

    def since(self, before: "Watermark", within: range) -> Iterator[tuple[range, range]]:
        """What has been filled since, as disjoint (tokens, layers)."""
        for first, last in pairwise(sorted({0, before.layers, self.layers, EVERY_LAYER.stop})):
            tokens = range(max(before.at(first), within.start), min(self.at(first), within.stop))
            if tokens:
                yield tokens, range(first, last)
