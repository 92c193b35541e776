"""When what happened to a request, for the metrics and the status page. It holds no text."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from time import monotonic
from typing import Any

from kvtransfer.client import Handoff

PHASES = ("queue", "prefill", "handoff", "decode")


@dataclass(eq=False)
class Record:
    """It follows the first prompt, and until that has a token, its latest attempt."""

    id: str = ""
    status: int | None = None
    prompt_tokens: int | None = None
    prefill: str | None = None
    decode: str | None = None
    handoff: Handoff | None = None
    failovers: int = 0
    began: float = field(default_factory=monotonic)
    seated: float | None = None
    prefilled: float | None = None
    decode_called: float | None = None
    kv_arrived: float | None = None
    first_token: float | None = None
    ended: float | None = None
    _last_tokens: dict[int, float] = field(default_factory=dict)

    def seat(self, decode: str) -> None:
        self.decode = decode
        if self.first_token is None:
            self.seated = monotonic()
            self.prefill = self.prefilled = self.decode_called = None

    def call_prefill(self, prefill: str) -> None:
        if self.first_token is None:
            self.prefill = prefill

    def end_prefill(self) -> None:
        if self.first_token is None:
            self.prefilled = monotonic()

    def call_decode(self, *, alone: bool) -> None:
        if self.first_token is None:
            self.decode_called, self.prefill = monotonic(), None if alone else self.prefill

    def arrive(self, handoff: Handoff, kv_seconds: float, first_token_seconds: float = 0) -> None:
        """The seconds are the decode worker's, from the start of its call."""
        called, now = self.decode_called or self.began, monotonic()
        told = min(called + first_token_seconds, now) if first_token_seconds else now
        self.handoff, self.first_token = handoff, self.first_token or told
        self.kv_arrived = min(called + kv_seconds, self.first_token)
        if self.prefill is None:  # Then computing the prompt is all that decode did until now.
            self.prefilled = self.kv_arrived = self.first_token
        else:
            # The end of a short prefill is not listened for.
            unheard = max(self.kv_arrived - handoff.seconds, called)
            self.prefilled = min(self.prefilled or unheard, self.kv_arrived)

    def token(self, sample: int) -> float | None:
        """The seconds since that sample's last."""
        now, last = monotonic(), self._last_tokens.get(sample)
        self._last_tokens[sample], self.first_token = now, self.first_token or now
        return last and now - last

    @property
    def phases(self) -> dict[str, float]:
        """Once its KV has arrived. They add up to the time to the first token."""
        times = (self.began, self.seated, self.prefilled, self.kv_arrived, self.first_token)
        known = [time for time in times if time is not None]
        return {name: b - a for name, (a, b) in zip(PHASES, pairwise(known), strict=True)}

    def shown(self) -> dict[str, Any]:
        """Each span is in seconds from the request's start. Prefill and transfer overlap."""
        now = monotonic()
        end, had_kv = self.ended or now, self.kv_arrived or self.first_token
        spans = {
            "queue": (self.began, self.seated),
            "prefill": (self.seated, self.prefilled or had_kv),
            "transfer": (self.prefill and self.decode_called, had_kv),
            "decode": (had_kv, end),
        }
        return {
            "id": self.id,
            "status": self.ended and self.status,
            "age": now - self.began,
            "prompt_tokens": self.prompt_tokens,
            "prefill": self.prefill,
            "decode": self.decode,
            "failovers": self.failovers,
            "kv_transfer": self.handoff and vars(self.handoff),
            "first_token": self.first_token and self.first_token - self.began,
            "spans": {
                name: [start - self.began, (stop or end) - self.began]
                for name, (start, stop) in spans.items()
                if isinstance(start, float)
            },
        }


RECORD = ContextVar[Record]("record")
"""That of the request in hand."""
