"""What is asked of the workers for one prompt, and how much of it they have delivered. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kvtransfer.client import Sampling, Step
from kvtransfer.keys import Prompt
from kvtransfer_services.router.fleet.index import Chains


@dataclass(frozen=True)
class Order:
    id: str
    prompt: Prompt
    sampling: Sampling | None
    """With its seed and max_tokens, so that any worker gives the same tokens. None only scores."""
    n: int = 1
    prompt_logprobs: int | None = None
    generated: tuple[int, ...] = ()

    @cached_property
    def context(self) -> Prompt:
        """The tokens whose KV is needed."""
        if not self.generated:
            return self.prompt
        return replace(self.prompt, tokens=(*self.prompt.tokens, *self.generated))

    @cached_property
    def chains(self) -> Chains:
        return Chains(self.context)

    @property
    def longest(self) -> int:
        """How many tokens it may come to."""
        return len(self.prompt) + ((self.sampling and self.sampling.max_tokens) or 0)


class Progress:
    """Tokens are all the state that a sample has, so this is enough to move it anywhere."""

    def __init__(self, order: Order) -> None:
        first = order.sampling.sample if order.sampling else 0
        self._order = order
        self.unfinished = {first + each: list(order.generated) for each in range(order.n)}
        self.advanced = False

    def add(self, step: Step) -> None:
        self.unfinished[step.sample] += step.tokens
        self.advanced = True

    def finish(self, sample: int) -> list[int]:
        """The tokens after the order's context whose KV was computed: all but the last."""
        return self.unfinished.pop(sample)[len(self._order.generated) : -1]

    def remainder(self) -> Iterator[Order]:
        """An order for each unfinished sample, since they no longer share all their tokens."""
        order = self._order
        for sample, tokens in self.unfinished.items():
            yield replace(
                order,
                id=f"{order.id}-{sample}" if order.n > 1 else order.id,
                sampling=order.sampling and replace(order.sampling, sample=sample),
                n=1,
                prompt_logprobs=None if tokens else order.prompt_logprobs,
                generated=tuple(tokens),
            )
