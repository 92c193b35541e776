"""Which workers take a prompt, whatever engine they run."""

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvtransfer.errors import KVTransferError
from kvtransfer_services.router.fleet.fleet import ROLES, Fleet
from kvtransfer_services.router.fleet.groups import Affinity
from kvtransfer_services.router.fleet.index import KeySpace
from kvtransfer_services.router.fleet.worker import Worker
from kvtransfer_services.router.scheduling.admission import Admission
from kvtransfer_services.router.scheduling.balancer import Balancer, Pick
from kvtransfer_services.router.scheduling.policy import policy_named
from kvtransfer_services.router.scheduling.request import Order
from kvtransfer_services.router.scheduling.stored import StoredPrefixes
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.status.metrics import Metrics
from kvtransfer_services.router.status.record import RECORD, Record

log = logging.getLogger(__name__)

BACKOFF = (0.0, 0.05, 0.25)
"""Seconds before each retry. A new token starts the count again."""
PREFILL_ATTEMPTS = 2
RECENT_REQUESTS = 100


@dataclass(frozen=True)
class Trip:
    order: Order
    record: Record
    affinity: Affinity
    failed: set[Worker] = field(default_factory=set)
    """Workers that have let it down. Their reports may not yet say that they are gone."""
    stored: dict[KeySpace, int] = field(default_factory=dict)
    """What the store holds of its prompt."""


class Chooser:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self.fleet, self.settings = fleet, settings
        self._admission = Admission(fleet, settings)
        self._balancers = {role: Balancer(policy_named(settings.policy)) for role in ROLES}
        self.stored = StoredPrefixes(settings) if settings.store else None
        self.metrics = Metrics(fleet, self._admission)
        self.recent = deque[Record](maxlen=RECENT_REQUESTS)

    @property
    def has_choice(self) -> bool:
        """Whether a prompt's tokens can make any difference to its way."""
        prefill, decode = (len(self.fleet.ready[role]) for role in ROLES)
        return max(prefill, decode) > 1 or bool(prefill and self.settings.min_remote_tokens)

    async def begin(self, order: Order, affinity: Affinity, *, is_first: bool = True) -> Trip:
        """A request's record follows its first prompt."""
        trip = Trip(order, RECORD.get() if is_first else Record(), affinity)
        if is_first:
            trip.record.prompt_tokens = len(order.prompt)
            self.recent.append(trip.record)
        if self.stored and order.prompt_logprobs is None:
            workers = [*self.fleet.ready["prefill"], *self.fleet.ready["decode"]]
            trip.stored.update(await self.stored.lookup(order.context, workers))
        return trip

    async def decode(self, trip: Trip, *, is_new: bool) -> Pick[Worker]:
        """Waits for a seat. Claim it, and call `affinity.calling`, before the next await."""
        retry = bool(trip.failed)
        vacant = await self._admission.enter(
            trip.order.longest, trip.affinity, is_new=is_new and not retry, is_retry=retry
        )
        pick = self._pick("decode", _without(trip.failed, vacant) or vacant, trip)
        trip.record.seat(pick.worker.address)
        return pick

    def prefills(self, trip: Trip, decode: Pick[Worker]) -> Iterator[Pick[Worker]]:
        """Those to try, each chosen once the last was blamed. With none, decode computes."""
        tokens, scored = len(trip.order.context), trip.order.prompt_logprobs is not None
        # Scores need logits, which no cache holds.
        if tokens - (0 if scored else decode.cached) < self.settings.min_remote_tokens:
            return
        for _ in range(PREFILL_ATTEMPTS):
            group = trip.affinity.among(self.fleet.ready["prefill"])
            vacant = [worker for worker in group if worker.takes(tokens)]
            if not (vacant := _without(trip.failed, vacant)):
                return
            pick = self._pick("prefill", vacant, trip)
            trip.record.call_prefill(pick.worker.address)
            yield pick

    def blame(self, trip: Trip, worker: Worker, error: KVTransferError) -> None:
        log.warning("leaving %s worker %s: %s", worker.role, worker.address, error)
        self.metrics.failovers.labels(worker.role, error.reason).inc()
        trip.record.failovers += 1
        trip.failed.add(worker)

    def _pick(self, role: str, workers: list[Worker], trip: Trip) -> Pick[Worker]:
        order = trip.order
        return self._balancers[role].pick(workers, order.chains, len(order.context), trip.stored)


def _without(failed: set[Worker], workers: list[Worker]) -> list[Worker]:
    return [worker for worker in workers if worker not in failed] if failed else workers
