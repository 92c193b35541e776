"""The one attention path: write the new tokens' KV to their pages, then attend to the pages.

Nothing here knows whether a prefix came from an earlier chunk, a decode step or another worker.
That is why those features cannot disagree.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvtransfer_services.engine.request import Span

# Bounds the context, padding included, that one segment of decode tokens gathers at a time.
_SEGMENT_TOKENS = 1 << 16

Planes = Mapping[tuple[int, str], Tensor]
"""The pool by (layer, part), each as [slots, heads, channels]."""


@dataclass(frozen=True)
class Segment:
    """Rows of a batch that attend in one call: one chunk, or a token each of many requests."""

    rows: slice
    slots: Tensor
    """[requests, context]: where each request's tokens lie in the pool."""
    mask: Tensor | None
    """[requests, 1, queries, context], added to the scores. None for a chunk with no prefix."""
    single: bool
    """Each request has one query."""

    def read(self, plane: Tensor) -> Tensor:
        """Gather [requests, context, heads, channels] from the pages."""
        return plane.index_select(0, self.slots.flatten()).view(*self.slots.shape, *plane.shape[1:])


class Batch:
    """The spans of one step, laid end to end in rows."""

    def __init__(self, spans: Sequence[Span], planes: Planes, block_size: int) -> None:
        self._planes, self._block_size = planes, block_size
        plane = next(iter(planes.values()))
        self._device, self._dtype = plane.device, plane.dtype
        self._offered = [span for span in spans if span.request.on_layer]
        self._announced = min(span.request.layers_announced for span in spans)
        self.tokens = self._tensor([token for span in spans for token in span.tokens])
        self.positions = self._tensor([at for span in spans for at in span.positions])
        self.segments: list[Segment] = []
        written, row = [], 0
        for members in _segments(spans):
            rows = slice(row, row := row + sum(map(len, members)))
            positions = self.positions[rows].view(len(members), -1)
            self.segments.append(self._segment(members, rows, positions))
            written.append(self.segments[-1].slots.gather(1, positions).flatten())
        self._written = torch.cat(written)

    def write(self, layer: int, part: str, values: Tensor) -> Tensor:
        """Store [rows, heads, channels] in the rows' slots, and return the whole plane."""
        plane = self._planes[layer, part]
        return plane if layer < self._announced else plane.index_copy_(0, self._written, values)

    def announce(self, layer: int) -> None:
        """All of this layer's KV is written."""
        for span in self._offered:
            if span.request.on_layer and span.request.layers_announced <= layer:
                span.request.layers_announced = layer + 1
                span.request.on_layer(span.stop, layer + 1)

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, device=self._device)

    def _segment(self, spans: list[Span], rows: slice, positions: Tensor) -> Segment:
        context = torch.arange(max(span.stop for span in spans), device=self._device)
        width = max(len(span.request.blocks) for span in spans)
        tables = self._tensor([(span.request.blocks + [0] * width)[:width] for span in spans])
        # Padding repeats the request's own last token. Masking alone would not do: any other slot
        # may hold NaN, and a weight of zero does not cancel that.
        tokens = torch.minimum(context, positions[:, -1:])
        blocks = tables.gather(1, tokens // self._block_size)
        slots = blocks * self._block_size + tokens % self._block_size
        single = len(spans[0]) == 1
        if not single and spans[0].start == 0:
            return Segment(rows, slots, None, single)
        hidden = context > positions[:, None, :, None]
        mask = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        return Segment(rows, slots, mask, single)


def _segments(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """Group neighbouring single tokens. Longest first, they waste under half on padding."""
    members = [spans[0]]
    for span in spans[1:]:
        longest = members[0].stop
        alike = len(span) == len(members[0]) == 1 and longest // 2 - 64 <= span.stop <= longest
        if not alike or longest * (len(members) + 1) > _SEGMENT_TOKENS:
            yield members
            members = []
        members.append(span)
    yield members


def attend(queries: Tensor, keys: Tensor, values: Tensor, segment: Segment, scale: float) -> Tensor:
    """Attend [rows, heads, channels] to keys and values as `Segment.read` shapes them."""
    requests, _, kv_heads, channels = keys.shape
    rows, heads, value_channels = *queries.shape[:2], values.shape[-1]
    if value_channels < channels:
        # The fused kernels want equal widths, and the fallback holds every score in memory.
        values = functional.pad(values, (0, channels - value_channels))
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    if segment.single:
        # The heads that share a KV head pose as its queries, so that it is read only once.
        queries = queries.view(requests, kv_heads, -1, channels)
    else:
        queries = queries.transpose(0, 1)[None]
        if kv_heads < heads:
            keys, values = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (keys, values))
    mixed = functional.scaled_dot_product_attention(
        queries, keys, values, segment.mask, is_causal=segment.mask is None, scale=scale
    )
    mixed = mixed.reshape(rows, heads, -1) if segment.single else mixed[0].transpose(0, 1)
    return mixed[..., :value_channels]
