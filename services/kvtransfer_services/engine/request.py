"""A request as the scheduler sees it. Pure."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvtransfer.client import Logprobs, Sampling
from kvtransfer.keys import block_keys

OnLayer = Callable[[int, int], None]
"""A callback for (tokens, layers): that much KV is written, or queued on the CUDA stream."""


@dataclass(eq=False)
class Request:
    """One sequence: a prompt, and one sample of its answer."""

    tokens: list[int]
    """The prompt, then what was generated. They are enough to rebuild everything else."""
    sampling: Sampling | None = None
    """How to generate. None computes the prompt's KV and generates nothing."""
    paused: bool = False
    """Whether it waits for a transfer. A paused request is neither run nor preempted."""
    prompt_logprobs: int | None = None
    """Score the prompt's tokens, each with this many alternatives."""
    root_key: bytes = b""
    resumed: int = 0
    """How many of the tokens it arrived with were generated elsewhere."""
    siblings: list["Request"] = field(default_factory=list)
    """Other samples of its prompt. Until its first token they hold nothing, and ride along."""
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    """How many of the tokens have their KV in the blocks."""
    cached: int = field(init=False)
    """How many of the prompt's came from the prefix cache, at every admission."""
    published: int = 0
    """How many of its blocks the prefix cache has been told of."""
    converted: bool = False
    """Whether any KV in its blocks came in another dtype."""
    scores: list[Logprobs] = field(default_factory=list)
    """The logprobs of the prompt's tokens, from the second on."""
    on_layer: OnLayer | None = None
    layers_announced: int = 0
    """The finished layers of the current span. A peer may read them, so none is written again."""
    prompt_len: int = field(init=False)
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.cached = self.prompt_len = len(self.tokens) - self.resumed

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def unscored(self) -> range:
        """The positions whose logits must still score the prompt's next token."""
        return range(len(self.scores), 0 if self.prompt_logprobs is None else self.prompt_len - 1)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache, which holds KV but no logits."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def keys(self, block_size: int) -> list[bytes]:
        """The key of each whole block of its tokens."""
        parent = self._keys[-1] if self._keys else self.root_key
        self._keys += block_keys(parent, self.tokens[len(self._keys) * block_size :], block_size)
        return self._keys


@dataclass(frozen=True)
class Span:
    """Tokens [start, stop) of a request, computed in one step.

    A whole prefill, a chunk of one and a decode step are all just spans.
    """

    request: Request
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def positions(self) -> range:
        return range(self.start, self.stop)

    @property
    def tokens(self) -> list[int]:
        return self.request.tokens[self.start : self.stop]

    @property
    def samples(self) -> bool:
        """Whether a new token follows from it."""
        return self.request.sampling is not None and self.stop == len(self.request.tokens)

    @property
    def scored(self) -> range:
        """Its positions whose logits score the prompt's next token."""
        unscored = self.request.unscored
        return range(max(self.start, unscored.start), min(self.stop, unscored.stop))

    @property
    def wanted(self) -> "Span":
        """Its end, from the first position whose logits are needed. It may be empty."""
        first = self.scored.start if self.scored else self.stop - self.samples
        return Span(self.request, first, self.stop)
