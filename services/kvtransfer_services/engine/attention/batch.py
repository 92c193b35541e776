"""The inputs of attention: a step's spans as tensors, and which tokens each one attends to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from kvtransfer_services.engine.request import Span

# On a CPU, a segment of decode tokens has at most this much context, padding included.
_SEGMENT_TOKENS = 1 << 16

Planes = Mapping[tuple[int, str], Tensor]
"""The pool by (layer, part), each as [slots, heads, channels]."""


@dataclass(frozen=True)
class Sparsity:
    """Phi-3-small's sparsity: the `local` latest blocks, and every `stride`-th one before them."""

    block: int
    local: int
    stride: int
    head_step: int
    """Each head's choice of distant blocks is shifted by this many from the previous head's."""


@dataclass(frozen=True)
class Pattern:
    """How a layer attends: the scale of its scores, and which earlier positions a token sees."""

    scale: float
    window: int | None = None
    """A token attends to this many tokens, itself included."""
    sparsity: Sparsity | None = None

    def first(self, query: int) -> int:
        """Return the earliest position that any head sees."""
        return max(query - self.window + 1, 0) if self.window else 0

    def first_dense(self, query: int) -> int:
        """Return the position from which every head sees every token."""
        if (sparse := self.sparsity) is None:
            return self.first(query)
        return max((query // sparse.block - sparse.local + 1) * sparse.block, self.first(query))

    def sees(self, queries: Tensor, keys: Tensor, heads: int) -> Tensor:
        """Return a mask [requests, heads or 1, queries, keys], from the positions of both."""
        queries = queries[:, None, :, None]
        seen = keys <= queries
        if self.window:
            seen &= keys > queries - self.window
        if sparse := self.sparsity:
            blocks = keys // sparse.block
            shifts = torch.arange(heads, device=keys.device)[:, None, None] * sparse.head_step
            near = blocks > queries // sparse.block - sparse.local
            seen = seen & (near | ((blocks + shifts + 1) % sparse.stride == 0))
        return seen


@dataclass(frozen=True)
class Segment:
    """Rows of a batch that attend in one call: one chunk, or a token each of many requests."""

    rows: slice
    positions: Tensor
    """[requests, queries]."""
    tables: Tensor
    """[requests, blocks]."""
    block_size: int
    start: int
    stop: int
    """The positions lie in [start, stop). The host knows that without asking the device."""

    @property
    def single(self) -> bool:
        """Whether each request has one query."""
        return self.positions.shape[1] == 1

    @cached_property
    def slots(self) -> Tensor:
        """The slots of each request's tokens in the pool, as [requests, stop]."""
        # Padding repeats the request's own last token. Masking alone would not do: any other slot
        # may hold NaN, and a weight of zero does not cancel that.
        context = torch.arange(self.stop, device=self.tables.device)
        tokens = torch.minimum(context, self.positions[:, -1:])
        blocks = self.tables.gather(1, tokens // self.block_size)
        return blocks * self.block_size + tokens % self.block_size


class Batch:
    """The spans of one step, laid end to end in rows."""

    def __init__(self, spans: Sequence[Span], planes: Planes, block_size: int) -> None:
        self.planes, self._block_size = planes, block_size
        self._device = next(iter(planes.values())).device
        self._offered = [span for span in spans if span.request.on_layer]
        self._announced = min(span.request.layers_announced for span in spans)
        self._wanted = [span.wanted for span in spans]
        ends = zip(self._wanted, accumulate(map(len, spans)), strict=True)
        self.wanted_rows = [row for span, end in ends for row in range(end - len(span), end)]
        self.inputs = self._tensor(np.concatenate([self._inputs(span) for span in spans], axis=1))
        self.tokens, self.positions, self._slots = self.inputs
        self.segments, row = [], 0
        for members in _segments(spans, padded=self._device.type == "cpu"):
            rows = slice(row, row := row + sum(map(len, members)))
            self.segments.append(self._segment(members, rows))

    def narrowed(self) -> "Batch":
        """Return a batch of just the `wanted_rows`, which are those whose logits are needed."""
        return Batch([span for span in self._wanted if span], self.planes, self._block_size)

    def write(self, layer: int, part: str, values: Tensor) -> None:
        """Store [rows, heads, channels] in the rows' slots."""
        if layer >= self._announced:
            self.planes[layer, part].index_copy_(0, self._slots, values)

    def announce(self, layer: int) -> None:
        """Tell the offered requests that all of this layer's KV is written."""
        for span in self._offered:
            if span.request.on_layer and span.request.layers_announced <= layer:
                span.request.layers_announced = layer + 1
                span.request.on_layer(span.stop, layer + 1)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _inputs(self, span: Span) -> np.ndarray:
        size, table = self._block_size, span.request.blocks
        positions = range(span.start, span.stop)
        slots = [table[at // size] * size + at % size for at in positions]
        return np.array([span.request.tokens[span.start : span.stop], positions, slots], np.int64)

    def _segment(self, spans: list[Span], rows: slice) -> Segment:
        tables = np.zeros((len(spans), max(len(span.request.blocks) for span in spans)), np.int64)
        for table, span in zip(tables, spans, strict=True):
            table[: len(span.request.blocks)] = span.request.blocks
        start, stop = min(span.start for span in spans), max(span.stop for span in spans)
        positions = self.positions[rows].view(len(spans), -1)
        return Segment(rows, positions, self._tensor(tables), self._block_size, start, stop)


def _segments(spans: Sequence[Span], padded: bool) -> Iterator[list[Span]]:
    """Group neighbouring single tokens. If the longest come first, padding wastes under half."""
    members = [spans[0]]
    for span in spans[1:]:
        longest = members[0].stop
        alike = longest // 2 - 64 <= span.stop <= longest
        fits = alike and longest * (len(members) + 1) <= _SEGMENT_TOKENS
        if not len(span) == len(members[0]) == 1 or (padded and not fits):
            yield members
            members = []
        members.append(span)
    yield members
