"""A router's Prometheus metrics."""

from collections import Counter as Tally
from collections.abc import Iterator, Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from kvtransfer.client import Handoff
from kvtransfer.errors import PeerUnavailableError
from kvtransfer_services.daemon.metrics import gauge
from kvtransfer_services.router.fleet.fleet import ROLES, Fleet
from kvtransfer_services.router.scheduling.admission import Admission
from kvtransfer_services.router.status.record import PHASES, Record

_SECONDS = [round(step * 10**power, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
_LOADS = (
    ("requests", "In progress on the ready workers, from any router.", "requests"),
    ("tokens", "Those that prefill has yet to compute, or that decode was given.", "backlog"),
)


class Metrics(Collector):
    def __init__(self, fleet: Fleet, admission: Admission) -> None:
        self._fleet, self._admission = fleet, admission
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "kvtransfer", registry=registry)

        def seconds(name: str, meaning: str, labels: Sequence[str] = ()) -> Histogram:
            return Histogram(
                name, meaning, labels, "kvtransfer", "", "seconds", registry, buckets=_SECONDS
            )

        self.responses = counter("responses", "Requests to generate that ended.", "status")
        self.failovers = counter("failovers", "Calls that were made again.", "role", "reason")
        self._handoffs = counter("handoffs", "Prompts that reached decode.", "route")
        self._bytes = counter("handoff_bytes", "KV that decode pulled.", "transport")
        self._moving = counter("handoff_seconds", "Time spent moving that KV.", "transport")
        self._first_token = seconds("first_token", "From a request's start to its first token.")
        self._phases = seconds("first_token_phase", "The parts of that time.", ["phase"])
        self._inter_token = seconds("inter_token", "From one token of a sample to the next.")
        # A series must be there at 0, or its first rise is lost.
        for role in ROLES:
            self.failovers.labels(role, PeerUnavailableError.reason)
        for route in ("disaggregated", "local", "recomputed"):
            self._handoffs.labels(route)
        for status in (200, 429, 500, 503):
            self.responses.labels(status)
        self._by_phase = {phase: self._phases.labels(phase) for phase in PHASES}
        ProcessCollector(registry=registry)
        registry.register(self)

    def arrived(
        self, record: Record, handoff: Handoff, kv_seconds: float, first_token_seconds: float = 0
    ) -> None:
        self._handoffs.labels(handoff.route).inc()
        if handoff.transport:
            self._bytes.labels(handoff.transport).inc(handoff.bytes)
            self._moving.labels(handoff.transport).inc(handoff.seconds)
        if record.id and record.handoff is None:
            record.arrive(handoff, kv_seconds, first_token_seconds)
            self._first_token.observe(sum((phases := record.phases).values()))
            for phase, spent in phases.items():
                self._by_phase[phase].observe(spent)

    def token(self, record: Record, sample: int) -> None:
        if (gap := record.token(sample)) is not None:
            self._inter_token.observe(gap)

    def collect(self) -> Iterator[Metric]:
        states = Tally[tuple[str, ...]]({(role, "ready"): 0 for role in self._fleet.roles})
        states.update((worker.role, worker.state) for worker in self._fleet.workers)
        yield gauge("workers", "Workers.", states, "role", "state")
        sizes: dict[tuple[str, ...], float] = {
            (group.fingerprint, role): len(getattr(group, role))
            for group in self._fleet.groups
            for role in ROLES
        }
        yield gauge(
            "group_workers", "Workers that are fit, by model.", sizes, "fingerprint", "role"
        )
        yield gauge("queued_prompts", "Prompts that wait for decode.", self._admission.waiting)
        for name, meaning, field in _LOADS:
            ready = self._fleet.ready.items()
            load = {role: sum(getattr(each, field) for each in workers) for role, workers in ready}
            yield gauge(f"load_{name}", meaning, load, "role")

    def text(self) -> bytes:
        return generate_latest(self._registry)
