"""CUDA graphs of the decode step, whose many small kernels take longer to launch than to run."""

import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvtransfer.client import Sampling
from kvtransfer_services.engine.attention import Batch
from kvtransfer_services.engine.models.decoder import Decoder
from kvtransfer_services.engine.request import Request, Span

_MOST_ROWS = 256


def can_capture(model: Decoder) -> bool:
    weight = model.embed_tokens.weight
    if not weight.is_cuda or model.config.mixture is None:
        return weight.is_cuda
    # Elsewhere torch's grouped matmul reads the groups' sizes on the host.
    generation, _ = torch.cuda.get_device_capability(weight.device)
    return weight.dtype == torch.bfloat16 and generation in (9, 10)


class Graphs:
    """Capturing writes to block 0, so create them while the pool holds nothing."""

    def __init__(
        self, model: Decoder, batch_of: Callable[[Sequence[Span]], Batch], seats: int, blocks: int
    ) -> None:
        self._batch_of, self._rows = batch_of, min(seats, _MOST_ROWS)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Batch, Tensor]] = {}
        blank = Span(Request([0], Sampling(), blocks=[0] * blocks), 0, 1)
        gc.collect()  # CUDA forbids freeing an old graph while a new one is being captured.
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        # Largest first, so that the others fit in its memory.
        for rows in sorted({self._padded(rows + 1) for rows in range(self._rows)}, reverse=True):
            graph, batch = torch.cuda.CUDAGraph(), batch_of([blank] * rows)
            model.forward(batch)  # Compiles and loads what a capture may only launch.
            with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                self._graphs[rows] = graph, batch, model.forward(batch)

    def covers(self, spans: Sequence[Span]) -> bool:
        """An offered span announces each layer from Python, which a graph would leave out."""
        plain = all(len(span) == 1 and not span.request.on_layer for span in spans)
        return plain and len(spans) <= self._rows

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """The hidden states, valid until the next call."""
        rows = self._padded(len(spans))
        graph, captured, hidden = self._graphs[rows]
        # Padding repeats the last span, and so writes the same KV to the same slot.
        batch = self._batch_of([*spans, *[spans[-1]] * (rows - len(spans))])
        tables = batch.segments[0].tables
        captured.inputs.copy_(batch.inputs)
        captured.segments[0].tables[:, : tables.shape[1]] = tables
        graph.replay()
        return hidden[: len(spans)]

    def _padded(self, rows: int) -> int:
        return min(1 << (rows - 1).bit_length(), -(-rows // 16) * 16, self._rows)
