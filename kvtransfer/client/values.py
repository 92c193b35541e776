"""The values that a client and a worker exchange, and their protobuf messages."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvtransfer.errors import InvalidRequestError
from kvtransfer.layout import KVLayout
from kvtransfer.rpc.codec import decode, encode, layout_from_proto, layout_to_proto
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.v1 import worker_pb2 as pb

MAX_LOGPROBS = 20
"""The most alternatives that a token's logprobs may list."""
MAX_SAMPLES = 128
"""The most samples that one prompt may have."""
EMBEDDED, VLLM, SGLANG = "embedded", "vllm", "sglang"
CALL_FIELD = "kvtransfer_call"
"""The key under which a router names its call, in vLLM's `kv_transfer_params` or in SGLang's
`custom_params`."""
EARLY_FIELD = "kvtransfer_early"
"""The key under which it asks for the ticket before the prompt is computed. The value is how many
bytes of each rank's layers are worth a rise of the watermark."""
SECONDS_FIELD = "kvtransfer_seconds"
"""The key under which a reply says when its KV and its first token came."""
FAILURE_FIELD = "kvtransfer_failure"
"""The key under which a reply gives the reason for which its ticket brought no KV."""
_UINT32 = 1 << 32


def ticket_params(ticket: Ticket) -> dict[str, object]:
    """Return the `kv_transfer_params` that have a vLLM instance pull with this ticket."""
    text = base64.b64encode(bytes(ticket)).decode()
    return {"do_remote_prefill": True, "do_remote_decode": False, "ticket": text}


_NO_BLOCKS = 16
"""The tokens in a key, where a model has only recurrent state or a page may be one token."""


def check_logprobs(name: str, count: int | None) -> None:
    if not 0 <= (count or 0) <= MAX_LOGPROBS:
        raise InvalidRequestError(f"{name} is {count}; it must be from 0 to {MAX_LOGPROBS}")


def short_key(key: bytes) -> int:
    """Shorten a block's key for a report. That is enough to route by, but never to serve by."""
    return int.from_bytes(key[:8], "little")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The sampling parameters of a request. The default is greedy."""

    max_tokens: int | None = None
    """The most tokens to generate. None goes up to the worker's max_model_len."""
    min_tokens: int = 0
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    seed: int | None = None
    sample: int = 0
    """Which of a prompt's samples this is. Randomness is keyed by (seed, sample, position)."""
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    presence_penalty: float = 0.0
    """Taken from the logit of each token that was generated before."""
    frequency_penalty: float = 0.0
    """The same, for each time that it was."""
    repetition_penalty: float = 1.0
    """Shrinks the logits of the tokens in the prompt or the answer."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """Score the generated tokens, each with this many alternatives."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))
        check_logprobs("logprobs", self.logprobs)
        most = _UINT32 - 1 if self.max_tokens is None else self.max_tokens
        rules = {
            "max_tokens": (1 <= most < _UINT32, "from 1 to 2**32 - 1"),
            "min_tokens": (0 <= self.min_tokens <= most, f"from 0 to max_tokens ({most})"),
            "temperature": (0 <= self.temperature < math.inf, "0 or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "top_k": (0 <= self.top_k < _UINT32, "from 0 to 2**32 - 1"),
            "seed": (-(1 << 63) <= (self.seed or 0) < 1 << 63, "a signed 64-bit integer"),
            "sample": (0 <= self.sample < _UINT32, "from 0 to 2**32 - 1"),
            "stop_token_ids": (all(0 <= t < _UINT32 for t in self.stop_token_ids), "token ids"),
            "presence_penalty": (-2 <= self.presence_penalty <= 2, "from -2 to 2"),
            "frequency_penalty": (-2 <= self.frequency_penalty <= 2, "from -2 to 2"),
            "repetition_penalty": (0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
            "logit_bias": (
                all(0 <= t < _UINT32 and abs(bias) <= 100 for t, bias in self.logit_bias.items()),
                "token ids, each with a bias from -100 to 100",
            ),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise InvalidRequestError(f"{name} is {getattr(self, name)}; it must be {rule}")

    def to_proto(self) -> pb.Sampling:
        return pb.Sampling(**vars(self))

    @classmethod
    def from_proto(cls, message: pb.Sampling) -> "Sampling":
        return decode(cls, message)


@dataclass(frozen=True)
class Logprobs:
    """How likely the model finds a token, before any bias, penalty or temperature."""

    logprob: float
    rank: int
    """1 is the likeliest."""
    top: Mapping[int, float]
    """The likeliest tokens in its place, best first."""

    def to_proto(self) -> pb.Logprobs:
        return pb.Logprobs(
            logprob=self.logprob,
            rank=self.rank,
            top_tokens=self.top.keys(),
            top_logprobs=self.top.values(),
        )

    @classmethod
    def from_proto(cls, message: pb.Logprobs) -> "Logprobs":
        top = dict(zip(message.top_tokens, message.top_logprobs, strict=True))
        return cls(message.logprob, message.rank, top)


@dataclass(frozen=True)
class Handoff:
    """How the prompt's KV reached the decode worker."""

    route: str
    """One of "disaggregated", "local" and "recomputed"."""
    transport: str | None = None
    tokens: int = 0
    bytes: int = 0
    seconds: float = 0.0

    def to_proto(self) -> pb.Handoff:
        return pb.Handoff(**vars(self))

    @classmethod
    def from_proto(cls, message: pb.Handoff) -> "Handoff":
        return decode(cls, message, transport=message.transport or None)


@dataclass(frozen=True)
class Step:
    """Some generated tokens. The first step has the handoff, and the last a finish reason."""

    tokens: tuple[int, ...]
    finish_reason: str | None = None
    """After "stop", the last token is the one that stopped it. The other reason is "length"."""
    handoff: Handoff | None = None
    logprobs: tuple[Logprobs, ...] = ()
    """If asked for: one for each token."""
    prompt_logprobs: tuple[Logprobs, ...] = ()
    """In the first step, if asked for: from the prompt's second token on."""
    cached_tokens: int = 0
    """In the first step: how many of the prompt's tokens were in this worker's prefix cache."""
    sample: int = 0
    """Which of the prompt's samples the tokens belong to."""
    kv_seconds: float = field(default=0.0, compare=False)
    """With the handoff: the seconds from the call's start until the KV arrived or was given up."""

    def to_proto(self) -> pb.Step:
        return pb.Step(
            tokens=self.tokens,
            finish_reason=self.finish_reason,
            handoff=self.handoff.to_proto() if self.handoff else None,
            logprobs=[each.to_proto() for each in self.logprobs],
            prompt_logprobs=[each.to_proto() for each in self.prompt_logprobs],
            cached_tokens=self.cached_tokens,
            sample=self.sample,
            kv_seconds=self.kv_seconds,
        )

    @classmethod
    def from_proto(cls, message: pb.Step) -> "Step":
        return cls(
            tuple(message.tokens),
            message.finish_reason or None,
            Handoff.from_proto(message.handoff) if message.HasField("handoff") else None,
            tuple(map(Logprobs.from_proto, message.logprobs)),
            tuple(map(Logprobs.from_proto, message.prompt_logprobs)),
            message.cached_tokens,
            message.sample,
            message.kv_seconds,
        )


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """A worker's role, layout, limits and counters."""

    role: str
    """One of "prefill", "decode" and "both"."""
    layout: KVLayout
    """The layout of its first rank."""
    max_model_len: int
    blocks_total: int
    blocks_in_use: int
    leases: int
    requests_total: int
    prompt_tokens_computed: int
    tokens_pulled: int
    pull_failures: Mapping[str, int]
    """Failed pulls, by the error's reason."""
    fallbacks: Mapping[str, int]
    """Peers for which `auto` passed over a transport, by that transport's name."""
    incarnation: str
    """A random id, new at each start of the worker and the same at each of its addresses."""
    max_requests: int
    allow_lossy: bool
    store: Mapping[str, int] = field(default_factory=dict)
    """Counters of its use of a store. Empty if it has none."""
    other_ranks: Sequence[KVLayout] = ()
    engine: str = ""
    """One of "embedded", "vllm" and "sglang". A worker of the first release names none."""

    @property
    def layouts(self) -> tuple[KVLayout, ...]:
        return (self.layout, *self.other_ranks)

    @property
    def block_size(self) -> int:
        """How many tokens each key of its reports adds to the one before."""
        if self.engine == SGLANG:
            return _NO_BLOCKS
        groups = [group for group in self.layout.groups if not group.state]
        # The windows beside a compressed cache have blocks of a few tokens, and are not reported.
        groups = [group for group in groups if group.compression > 1] or groups
        return min((g.block_size * g.compression for g in groups), default=_NO_BLOCKS)

    def to_proto(self) -> pb.WorkerInfo:
        first, *others = map(layout_to_proto, self.layouts)
        return encode(pb.WorkerInfo, self, layout=first, other_ranks=others)

    @classmethod
    def from_proto(cls, message: pb.WorkerInfo) -> "WorkerInfo":
        first, *others = map(layout_from_proto, (message.layout, *message.other_ranks))
        return decode(cls, message, layout=first, other_ranks=tuple(others))


@dataclass(frozen=True, kw_only=True)
class Report:
    """A worker's whole state, or how it has changed since the last report."""

    info: WorkerInfo | None = None
    """Set in the first report and after a change of model. Such a report has the whole state."""
    stored: Sequence[int] = ()
    """Blocks that entered the prefix cache, each as its key's first 8 bytes, little-endian."""
    evicted: Sequence[int] = ()
    requests: int = 0
    """The requests in progress from other clients than the one that watches."""
    backlog: int = 0
    """Their tokens that a prefill worker has yet to compute, or that a decode worker was given."""
    draining: bool = False

    def to_proto(self) -> pb.Report:
        return encode(pb.Report, self, info=self.info and self.info.to_proto())

    @classmethod
    def from_proto(cls, message: pb.Report) -> "Report":
        info = WorkerInfo.from_proto(message.info) if message.HasField("info") else None
        return decode(cls, message, info=info)
