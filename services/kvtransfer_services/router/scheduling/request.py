"""What the workers are asked to do for one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from kvtransfer.client import Sampling
from kvtransfer.keys import Prompt
from kvtransfer_services.router.fleet.index import Chains


@dataclass(frozen=True)
class WorkerRequest:
    """One prompt and its `n` samples. Its length is that of its context."""

    id: str
    prompt: Prompt
    sampling: Sampling | None
    """Has a seed and max_tokens, so that any worker gives the same tokens. None only scores."""
    n: int = 1
    prompt_logprobs: int | None = None
    generated: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.prompt) + len(self.generated)

    @cached_property
    def context(self) -> Prompt:
        """The tokens whose KV is needed: the prompt, and what another worker has generated."""
        if not self.generated:
            return self.prompt
        return replace(self.prompt, tokens=(*self.prompt.tokens, *self.generated))

    @cached_property
    def chains(self) -> Chains:
        return Chains(self.context)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + ((self.sampling and self.sampling.max_tokens) or 0)

    @property
    def is_scored(self) -> bool:
        return self.prompt_logprobs is not None

    def uncached(self, cached: int) -> int:
        """Count the tokens left to compute. Scores need logits, which no cache holds."""
        return len(self) - (0 if self.is_scored else cached)

    def resumed(self, sample: int, tokens: Sequence[int]) -> Self:
        """Return the request that carries one sample on from the tokens that it has."""
        return replace(
            self,
            id=f"{self.id}-{sample}" if self.n > 1 else self.id,
            sampling=self.sampling and replace(self.sampling, sample=sample),
            n=1,
            prompt_logprobs=None if tokens else self.prompt_logprobs,
            generated=tuple(tokens),
        )
