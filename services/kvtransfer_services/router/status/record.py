"""The record of each request: its times, its workers and why they were chosen. It holds no text."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from time import monotonic
from typing import TYPE_CHECKING, Any

from kvtransfer import Handoff
from kvtransfer_services.router.fleet.worker import RemoteWorker
from kvtransfer_services.router.scheduling.policy import Pick

if TYPE_CHECKING:
    from kvtransfer_services.router.status.tracing import RequestTrace

PHASES = ("queue", "prefill", "handoff", "decode")


@dataclass(eq=False)
class RequestRecord:
    """The times and workers of a request's first prompt: of its latest attempt, until a token."""

    id: str = ""
    status: int | None = None
    prompt_tokens: int | None = None
    prefill: str | None = None
    decode: str | None = None
    handoff: Handoff | None = None
    failovers: int = 0
    began: float = field(default_factory=monotonic)
    queued: float | None = None
    had_room: float | None = None
    admitted: float | None = None
    prefilled: float | None = None
    decode_called: float | None = None
    kv_arrived: float | None = None
    first_token: float | None = None
    ended: float | None = None
    last_tokens: dict[int, float] = field(default_factory=dict)
    choices: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By role, what the policy knew of the worker that it chose."""
    alone: str | None = None
    """Why no prefill worker was asked, or gave anything."""
    trace: "RequestTrace | None" = None

    def on_decode_chosen(self, pick: Pick[RemoteWorker], policy: str, had_room: float) -> None:
        self.decode = pick.worker.address
        if self.first_token is None:
            self.had_room, self.admitted = had_room, monotonic()
            self.prefill = self.prefilled = self.decode_called = self.alone = None
            self.choices = {"decode": _choice(pick, policy)}

    def on_prefill_called(self, pick: Pick[RemoteWorker], policy: str) -> None:
        if self.first_token is None:
            self.prefill, self.choices["prefill"] = pick.worker.address, _choice(pick, policy)
        if self.trace:
            self.trace.on_leg("prefill", pick.worker.address)

    def on_failure(self, role: str, reason: str) -> None:
        self.failovers += 1
        if self.trace:
            self.trace.on_failure(role, reason)

    def headers(self, role: str, given: Mapping[str, str]) -> Mapping[str, str]:
        """Return a leg's headers. With a trace, they name that leg as the engine's parent."""
        return {**given, **self.trace.headers(role)} if self.trace else given

    def on_prefill_done(self) -> None:
        if self.first_token is None:
            self.prefilled = monotonic()

    def on_decode_called(self, *, alone: bool) -> None:
        if self.first_token is None:
            self.decode_called, self.prefill = monotonic(), None if alone else self.prefill
            self.alone = (self.alone or "no prefill worker gave a ticket") if alone else None
        if self.trace:
            self.trace.on_leg("decode", self.decode or "")

    def on_handoff(
        self, handoff: Handoff, kv_seconds: float, first_token_seconds: float = 0
    ) -> None:
        """Note that the KV has arrived. The decode worker counts the seconds from its call."""
        called, now = self.decode_called or self.began, monotonic()
        told = min(called + first_token_seconds, now) if first_token_seconds else now
        self.handoff, self.first_token = handoff, self.first_token or told
        self.kv_arrived = min(called + kv_seconds, self.first_token)
        if self.prefill is None:  # Then computing the prompt is all that decode did until now.
            self.prefilled = self.kv_arrived = self.first_token
        else:
            # The end of a short prefill is not listened for.
            estimate = max(self.kv_arrived - handoff.seconds, called)
            self.prefilled = min(self.prefilled or estimate, self.kv_arrived)

    @property
    def phases(self) -> dict[str, float]:
        """The seconds that add up to the time to first token. They need the handoff."""
        times = (self.began, self.admitted, self.prefilled, self.kv_arrived, self.first_token)
        known = [time for time in times if time is not None]
        return {name: b - a for name, (a, b) in zip(PHASES, pairwise(known), strict=True)}

    def to_json(self) -> dict[str, Any]:
        """Describe it for /requests. Spans count seconds from its start, and may overlap."""
        now = monotonic()
        end, had_kv = self.ended or now, self.kv_arrived or self.first_token
        spans = {
            "queue": (self.began, self.admitted),
            "prefill": (self.admitted, self.prefilled or had_kv),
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
            "why": {**self.choices, "alone": self.alone},
            "failovers": self.failovers,
            "kv_transfer": self.handoff and vars(self.handoff),
            "first_token": self.first_token and self.first_token - self.began,
            "spans": {
                name: [start - self.began, (stop or end) - self.began]
                for name, (start, stop) in spans.items()
                if isinstance(start, float)
            },
        }


def _choice(pick: Pick[RemoteWorker], policy: str) -> dict[str, Any]:
    known = pick.candidate
    return {
        "policy": policy,
        "among": pick.among,
        "cached": known.cached,
        "most_cached": pick.held,
        "stored": known.stored,
        "requests": known.requests,
        "backlog": known.backlog,
    }


RECORD = ContextVar[RequestRecord]("record")


def total_handoff(handoffs: Sequence[Handoff]) -> Handoff:
    """Add handoffs up to a response's `kv_transfer`. A recompute among them is never hidden."""
    routes = {handoff.route for handoff in handoffs}
    transports = {name for each in handoffs if each.transport for name in each.transport.split("+")}
    return Handoff(
        route=next((r for r in ("recomputed", "disaggregated") if r in routes), "local"),
        transport="+".join(sorted(transports)) or None,
        tokens=sum(handoff.tokens for handoff in handoffs),
        bytes=sum(handoff.bytes for handoff in handoffs),
        seconds=sum(handoff.seconds for handoff in handoffs),
    )
