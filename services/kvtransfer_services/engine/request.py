"""A request as the scheduler sees it. Pure."""

from dataclasses import dataclass, field

from kvtransfer.client import Sampling


@dataclass(eq=False)
class Request:
    tokens: list[int]
    """The prompt, then what was generated. They are enough to rebuild everything else."""
    sampling: Sampling | None = None
    """None computes the prompt's KV and generates nothing."""
    paused: bool = False
    """Its blocks are being filled from elsewhere, so it is neither run nor preempted."""
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    """How many of the tokens have their KV in the blocks."""
    prompt_len: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_len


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
