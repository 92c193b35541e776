"""Runs one step on the device: it writes the spans' KV, and returns tokens and logprobs."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from kvtransfer import Logprobs, PagedCache, Sampling
from kvtransfer_services.engine.attention import Batch
from kvtransfer_services.engine.models.decoder import Decoder
from kvtransfer_services.engine.request import Request, Span
from kvtransfer_services.engine.sampling import sample, score

_MAX_GRAPH_ROWS = 256
# A row of logits is as wide as the vocabulary, so no more than this many exist at once.
_LOGIT_ROWS = 256


def can_capture(model: Decoder) -> bool:
    weight = model.embed_tokens.weight
    if not weight.is_cuda or model.config.moe is None:
        return weight.is_cuda
    # On other GPUs and dtypes, torch's grouped matmul reads the groups' sizes on the host.
    generation, _ = torch.cuda.get_device_capability(weight.device)
    return weight.dtype == torch.bfloat16 and generation in (9, 10)


class DecodeGraphs:
    """CUDA graphs of the decode step, whose small kernels take longer to launch than to run.

    Capturing writes to block 0, so create them while the pool holds nothing.
    """

    def __init__(
        self,
        model: Decoder,
        batch_of: Callable[[Sequence[Span]], Batch],
        max_num_seqs: int,
        blocks: int,
    ) -> None:
        self._batch_of, self._rows = batch_of, min(max_num_seqs, _MAX_GRAPH_ROWS)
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
        """Whether a graph can run these spans. It cannot announce the layers of an offered one."""
        plain = all(len(span) == 1 and not span.request.on_layer for span in spans)
        return plain and len(spans) <= self._rows

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Return the hidden states, which are valid until the next call."""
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


@dataclass
class Output:
    """The result of one span, besides its KV."""

    scores: list[Logprobs] = field(default_factory=list)
    token: int | None = None
    logprobs: tuple[Logprobs, ...] = ()


class ModelRunner:
    """Runs the model over the KV pool, through a CUDA graph where one covers the step."""

    @torch.inference_mode()
    def __init__(
        self, model: Decoder, cache: PagedCache, max_num_seqs: int, max_model_len: int
    ) -> None:
        self.model = model
        views = {plane.key: cache.view(*plane.key) for plane in cache.layout.planes}
        planes = {key: view.view(-1, *view.shape[2:]) for key, view in views.items()}
        self._views = list(views.values())
        [group] = cache.layout.groups
        self._batch_of = partial(Batch, planes=planes, block_size=group.block_size)
        self.graphs = None
        if can_capture(model):
            blocks = group.blocks(max_model_len)
            self.graphs = DecodeGraphs(model, self._batch_of, max_num_seqs, blocks)

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Write the spans' KV, and return their hidden states, end to end."""
        if self.graphs and self.graphs.covers(spans):
            return self.graphs.forward(spans)
        return self.model.forward(self._batch_of(spans))

    @torch.inference_mode()
    def step(self, spans: Sequence[Span]) -> dict[Request, Output]:
        """Compute the spans and sample. No request advances, so a failed step can be run again."""
        spans = sorted(spans, key=lambda span: (len(span), -span.stop))  # Batch groups these best.
        hidden = self.forward(spans)
        ends = list(zip(spans, accumulate(map(len, spans)), strict=True))
        rows = {
            request: end - 1
            for span, end in ends
            if span.samples
            for request in (span.request, *span.request.siblings)
        }
        # On a GPU this also waits for the step, so the KV has landed by the time we return.
        _check_finite(hidden)
        outputs = {span.request: Output(self._score(span, hidden, end)) for span, end in ends}
        for first in range(0, len(rows), _LOGIT_ROWS):
            requests = list(rows)[first : first + _LOGIT_ROWS]
            _sample_into(self._logits(hidden[[rows[each] for each in requests]]), requests, outputs)
        return outputs

    @torch.inference_mode()
    def copy_block(self, source: int, target: int) -> None:
        for view in self._views:
            view[target] = view[source]

    def _logits(self, hidden: Tensor) -> Tensor:
        return _check_finite(self.model.logits(hidden))

    def _score(self, span: Span, hidden: Tensor, end: int) -> list[Logprobs]:
        """Return a span's prompt logprobs. Its rows of `hidden` are those just before `end`."""
        request, scores = span.request, []
        for first in span.scored[::_LOGIT_ROWS]:
            tokens = request.tokens[first + 1 : min(first + _LOGIT_ROWS, span.scored.stop) + 1]
            logits = self._logits(hidden[end - span.stop + first :][: len(tokens)])
            scores += score(logits, tokens, [request.prompt_logprobs or 0] * len(tokens))
        return scores


def _sample_into(
    logits: Tensor, requests: Sequence[Request], outputs: dict[Request, Output]
) -> None:
    tokens, asked = sample(logits, requests), {}
    for row, request in enumerate(requests):
        outputs.setdefault(request, Output()).token = tokens[row]
        if request.sampling and request.sampling.logprobs is not None:
            asked[row] = request.sampling.logprobs
    if asked:
        scores = score(logits[list(asked)], [tokens[row] for row in asked], list(asked.values()))
        for row, logprobs in zip(asked, scores, strict=True):
            outputs[requests[row]].logprobs = (logprobs,)


def _check_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ArithmeticError("the model's output is not finite")
    return values
