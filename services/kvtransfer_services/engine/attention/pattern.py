"""Which of the tokens before it a token attends to. It depends on positions alone."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sparsity:
    """Phi-3-small's: the `local` latest blocks of tokens, and every `stride`-th one before."""

    block: int
    local: int
    stride: int
    head_step: int
    """Each head's choice of distant blocks is shifted by this many from the previous head's."""


@dataclass(frozen=True)
class Pattern:
    window: int | None = None
    """A token attends to this many tokens, itself included."""
    sparsity: Sparsity | None = None

    def first(self, query: int) -> int:
        """No head looks further back than this position."""
        return max(query - self.window + 1, 0) if self.window else 0

    def first_dense(self, query: int) -> int:
        """From this position on, every head sees every token."""
        if (sparse := self.sparsity) is None:
            return self.first(query)
        return max((query // sparse.block - sparse.local + 1) * sparse.block, self.first(query))

    def sees(self, queries: Tensor, keys: Tensor, heads: int) -> Tensor:
        """[requests, heads or 1, queries, keys], from positions [requests, queries] and [keys]."""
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
