"""A request as the scheduler sees it, and the limits that it must fit to get there. Pure."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from kvtransfer import InvalidRequestError, Logprobs, Sampling
from kvtransfer.client.values import MAX_SAMPLES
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
    prompt_logprobs: int | None = None
    """Score the prompt's tokens, each with this many alternatives."""
    root_key: bytes = b""
    resumed: int = 0
    """How many of the tokens it arrived with were generated elsewhere."""
    paused: bool = False
    """Whether it waits for a transfer. A paused request is neither run nor preempted."""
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

    def resume(self, added: int, on_layer: OnLayer | None, converted: bool) -> None:
        self.computed += added
        self.converted |= converted
        self.paused, self.on_layer = False, on_layer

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


def finish_reason(generated: Sequence[int], sampling: Sampling) -> str | None:
    if generated and generated[-1] in sampling.stop_token_ids:
        return "stop"
    return "length" if sampling.max_tokens and len(generated) >= sampling.max_tokens else None


@dataclass(frozen=True)
class Limits:
    """What a request must fit: the vocabulary and the longest context."""

    vocab_size: int
    max_model_len: int
    eos_tokens: tuple[int, ...]
    remedy: str
    """How this worker's max_model_len could be raised."""

    def check_prompt(self, tokens: Sequence[int], max_tokens: int = 0) -> None:
        if not tokens:
            raise InvalidRequestError("the prompt has 0 tokens; it needs 1 or more")
        if len(tokens) + max_tokens > self.max_model_len:
            output = f" and the output up to {max_tokens}" if max_tokens else ""
            raise InvalidRequestError(
                f"the prompt has {len(tokens)} tokens{output}, but max_model_len is "
                f"{self.max_model_len}; ask for fewer tokens, or {self.remedy}"
            )
        self._check_ids("the prompt", tokens)

    def complete(
        self, prompt: Sequence[int], generated: Sequence[int], sampling: Sampling, n: int
    ) -> list[Sampling]:
        """Check a request, and return each sample's sampling, with max_tokens, seed and EOS set."""
        room = self.max_model_len - len(prompt)
        max_tokens = sampling.max_tokens or max(room, sampling.min_tokens, 1)
        self.check_prompt(prompt, max_tokens)
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        self._check_ids("logit_bias", list(sampling.logit_bias))
        self._check_ids("the answer so far", generated)
        stops = set(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            stops.update(token for token in self.eos_tokens if 0 <= token < self.vocab_size)
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        sampling = replace(sampling, max_tokens=max_tokens, seed=seed, stop_token_ids=tuple(stops))
        if reason := finish_reason(generated, sampling):
            raise InvalidRequestError(
                f"the answer so far has {len(generated)} tokens and has already ended ({reason}); "
                "there is nothing to resume"
            )
        if not 1 <= n <= MAX_SAMPLES:
            raise InvalidRequestError(f"n is {n}; it must be from 1 to {MAX_SAMPLES}")
        return [replace(sampling, sample=sampling.sample + index) for index in range(n)]

    def _check_ids(self, where: str, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise InvalidRequestError(
                    f"{where} has token id {token}, but the vocabulary has {self.vocab_size} "
                    "tokens; use this model's tokenizer"
                )
