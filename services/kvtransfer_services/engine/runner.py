"""Runs one step on the device: spans in, KV written, tokens out."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvtransfer import PagedCache
from kvtransfer_services.engine.attention import Batch
from kvtransfer_services.engine.models.decoder import Decoder
from kvtransfer_services.engine.request import Request, Span
from kvtransfer_services.engine.sampling import sample

# Not cuDNN: it builds a kernel for each new shape, and every step brings one.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Runner:
    def __init__(self, model: Decoder, cache: PagedCache) -> None:
        self._model = model
        views = {plane.key: cache.view(*plane.key) for plane in cache.layout.planes}
        self._planes = {key: view.view(-1, *view.shape[2:]) for key, view in views.items()}
        self._block_size = cache.layout.groups[0].block_size

    @torch.inference_mode()
    def logits(self, spans: Sequence[Span]) -> dict[Request, Tensor]:
        """Write the spans' KV, and give the next token's logits to those that sample."""
        spans = sorted(spans, key=lambda span: (len(span), -span.stop))  # As Batch groups best.
        batch = Batch(spans, self._planes, self._block_size)
        with sdpa_kernel(_BACKENDS):
            hidden = self._model(batch)
        ends = zip(spans, batch.last_rows, strict=True)
        rows = {span.request: row for span, row in ends if span.samples}
        logits = self._model.logits(hidden[list(rows.values())])
        # On a GPU this also waits for the step, so the KV has landed by the time we return.
        if not (hidden.isfinite().all() and logits.isfinite().all()):
            raise ArithmeticError("the model's output is not finite")
        return dict(zip(rows, logits, strict=True))

    @torch.inference_mode()
    def step(self, spans: Sequence[Span]) -> dict[Request, int]:
        """The new tokens. It changes no request, so a step that failed can be run again."""
        tokens = {
            request: sample(logits, request, request.sampling)
            for request, logits in self.logits(spans).items()
            if request.sampling
        }
        return {request: int(token) for request, token in tokens.items()}
