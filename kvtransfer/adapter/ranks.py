"""An engine's ranks, as its scheduler uses them.

The scheduler has no cache of its own. It calls a `RankGroup` as it would call a connector, and the
group turns those calls into one `StepPlan` for each step. In each rank a `RankRunner` carries that
out on the real connector, and answers with a `StepReport`. The engine carries both messages.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any

import numpy as np

from kvtransfer.adapter.base import Tables
from kvtransfer.adapter.status import Counters
from kvtransfer.cache import PagedCache
from kvtransfer.connector import Offer, Pull, Readers, Receipt
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.errors import KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.layout import Group, KVLayout
from kvtransfer.plan.selection import ABSENT
from kvtransfer.rpc.ticket import Source, Ticket
from kvtransfer.rpc.trust import Trust

_RENEWALS = 1024
"""The most renewals at once, so that a silent source delays no other. Threads start as needed."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankCache:
    """One rank's cache, as an integration describes it."""

    cache: PagedCache
    groups: Mapping[int, Group]
    """The groups with layers on this rank, by the engine's numbers, in its scheduler's blocks."""
    split: int = 1
    """How many blocks the kernels, and so the layout, make of each of the scheduler's."""

    def tables(self, tables: Tables) -> Tables:
        """Translate the scheduler's block tables into the layout's."""
        ours = [np.array(tables[number], np.int64)[:, None] for number in self.groups]
        parts = np.arange(self.split)
        return [
            np.where(t == ABSENT, ABSENT, t * self.split + parts).ravel().tolist() for t in ours
        ]


@dataclass(frozen=True)
class RankInfo:
    """What each rank tells the scheduler once, at start-up."""

    layout: KVLayout
    groups: Mapping[int, Group]
    source: Source | None
    """The rank's part of every ticket, if it listens."""


@dataclass
class StepPlan:
    """What the scheduler asks of its ranks in one step."""

    model: str = ""
    """The fingerprint of the weights that the step runs on."""
    offers: list[tuple[bytes, Prompt, Tables]] = field(default_factory=list)
    revocations: list[bytes] = field(default_factory=list)
    pulls: list[tuple[str, Tables, dict[str, Any]]] = field(default_factory=list)
    """Each request, its blocks, and the other keywords of `Connector.pull`."""
    renewals: list[Ticket] = field(default_factory=list)
    releases: list[Ticket] = field(default_factory=list)
    mismatches: list[tuple[str, Ticket]] = field(default_factory=list)
    """Tickets for another model. A rank finds out what differs, and logs it."""


@dataclass
class StepReport:
    """A rank's answers. It answers each offer and pull exactly once, in whichever step it can."""

    opened: list[bytes] = field(default_factory=list)
    ended: list[tuple[bytes, str]] = field(default_factory=list)
    """Each lease, and how it ended."""
    pulled: list[tuple[bytes, Receipt | KVTransferError]] = field(default_factory=list)
    """Each pull's id, and its result."""
    sources: list[tuple[int, Source]] = field(default_factory=list)
    """Each rank whose connector has started anew, and its part of later tickets."""
    fallbacks: Counter[str] = field(default_factory=Counter)

    def aggregate(self, other: "StepReport") -> "StepReport":
        return StepReport(
            **{name: ours + getattr(other, name) for name, ours in vars(self).items()}
        )


class GroupOffer(Future[str]):
    """An offer on all ranks. Its result says how its lease ended."""

    def __init__(self, ticket: Ticket, revoke: Callable[[], object]) -> None:
        super().__init__()
        self.ticket, self.revoke = ticket, revoke
        self.opened = Future[bool]()
        """True once every rank serves the lease, or False if one could not."""
        self.openings, self.endings = 0, list[str]()

    def wait(self) -> str:
        return self.result()


class GroupPull(Future[Receipt]):
    """A pull on all ranks. It is done once no rank can write any more."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # Only a rank can cancel it.
        self.results: list[Receipt | KVTransferError] = []

    def conclude(self) -> None:
        """Set the result from those of the ranks: the first error, or the sum of the receipts."""
        if errors := [each for each in self.results if isinstance(each, KVTransferError)]:
            self.set_exception(errors[0])
            return
        receipts = [each for each in self.results if isinstance(each, Receipt)]
        transports = {name for receipt in receipts for name in receipt.transport.split("+")}
        total = Receipt(
            "+".join(sorted(transports)),
            max(receipt.tokens for receipt in receipts),
            sum(receipt.bytes for receipt in receipts),
            max(receipt.seconds for receipt in receipts),
            any(receipt.converted for receipt in receipts),
        )
        self.set_result(total)


class RankGroup:
    """All ranks as one connector, in the scheduler. Any thread may release or revoke."""

    def __init__(self, ranks: Sequence[RankInfo], trust: Trust, counters: Counters) -> None:
        self._size, self._trust, self._counters = len(ranks), trust, counters
        self._sources = [rank.source for rank in ranks if rank.source]
        self._offers: dict[bytes, GroupOffer] = {}
        self._pulls: dict[bytes, GroupPull] = {}
        self._plan = StepPlan()
        self._releases, self._revocations = SimpleQueue[Ticket](), SimpleQueue[bytes]()

    @property
    def leases(self) -> int:
        return len(self._offers)

    @property
    def fallbacks(self) -> Mapping[str, int]:
        return dict(self._counters["fallbacks"])

    def offer(self, model: str, prompt: Prompt, tables: Tables) -> GroupOffer:
        """Write the ticket now. It is good once every rank has run the next plan."""
        lease = secrets.token_bytes(16)
        sources = tuple(replace(source, lease=lease) for source in self._sources)
        ticket = Ticket(model, prompt.digest, len(prompt), sources).signed(self._trust)
        self._plan.offers.append((lease, prompt, tables))
        offer = self._offers[lease] = GroupOffer(ticket, lambda: self._revocations.put(lease))
        return offer

    def pull(self, request_id: str, tables: Tables, **keywords: object) -> GroupPull:
        readers = Readers.new(self._size)
        self._plan.pulls.append((request_id, tables, keywords | {"readers": readers}))
        return self._pulls.setdefault(readers.pull_id, GroupPull())

    def renew(self, ticket: Ticket) -> None:
        self._plan.renewals.append(ticket)

    def release(self, ticket: Ticket) -> None:
        self._releases.put(ticket)

    def log_mismatch(self, warning: str, ticket: Ticket) -> None:
        self._plan.mismatches.append((warning, ticket))

    def take_plan(self, model: str) -> StepPlan:
        plan, self._plan = self._plan, StepPlan()
        plan.model = model
        plan.releases = [self._releases.get() for _ in range(self._releases.qsize())]
        plan.revocations = [self._revocations.get() for _ in range(self._revocations.qsize())]
        return plan

    def on_report(self, report: StepReport) -> None:
        """End each offer and pull for which the last rank has now answered."""
        for rank, source in report.sources:
            self._sources[rank] = source
        for lease in report.opened:
            offer = self._offers[lease]
            offer.openings += 1
            if offer.openings == self._size:
                offer.opened.set_result(True)
        for lease, ending in report.ended:
            offer = self._offers[lease]
            offer.endings.append(ending)
            if len(offer.endings) == self._size:
                if not offer.opened.done():
                    offer.opened.set_result(False)
                self._offers.pop(lease).set_result(max(offer.endings, key="released".__ne__))
        for pull_id, result in report.pulled:
            self._pulls[pull_id].results.append(result)
            if len(self._pulls[pull_id].results) == self._size:
                self._pulls.pop(pull_id).conclude()
        for transport, peers in report.fallbacks.items():
            self._counters.add("fallbacks", transport, peers)


class RankRunner:
    """Carries out the scheduler's plans on one rank's connector, and never waits.

    `describe` describes the cache again, as it is now. `connect` opens a connector on it.
    """

    def __init__(
        self,
        rank: int,
        cache: RankCache,
        describe: Callable[[], RankCache],
        connect: Callable[[], HostedConnector],
    ) -> None:
        self._rank, self._cache, self._describe, self._connect = rank, cache, describe, connect
        self._connector, self._connected = connect(), True
        self._model = cache.cache.layout.model
        self._offers: dict[bytes, Offer] = {}
        self._pulls: dict[str, tuple[bytes, Pull | Future[Receipt]]] = {}
        """Each request's pull and its id."""
        self._plan, self._report, self._fallbacks = StepPlan(), StepReport(), Counter[str]()
        self._renewals = ThreadPoolExecutor(_RENEWALS, "kvtransfer-renew")

    def info(self) -> RankInfo:
        return RankInfo(self._cache.cache.layout, self._cache.groups, self._connector.source)

    def start_step(self, plan: StepPlan) -> None:
        """Start all but the offers, which may be of tokens that this step has yet to compute."""
        self._plan = plan
        if plan.model != self._model:
            self._rename(plan.model)
        for request_id, tables, keywords in plan.pulls:
            self._pulls[request_id] = keywords["readers"].pull_id, self._pull(tables, keywords)
        if self._rank == 0:
            for ticket in plan.renewals:  # A renewal that fails leaves its pull to say why.
                self._renewals.submit(self._connector.renew, ticket)
            for ticket in plan.releases:
                self._connector.release(ticket)
            for mismatch in plan.mismatches:
                self._renewals.submit(self._connector.log_mismatch, *mismatch)

    def _pull(self, tables: Tables, keywords: dict[str, Any]) -> Pull | Future[Receipt]:
        """Start a pull. One that is refused at once is reported like any that fails."""
        try:
            blocks = self._cache.tables(tables)
            return self._connector.pull(blocks=blocks, rank=self._rank, **keywords)
        except KVTransferError as error:
            refused = Future[Receipt]()
            refused.set_exception(error)
            return refused

    def _rename(self, model: str) -> None:
        """Follow a change of the weights. A quantised cache's scales are among them."""
        self._model = model
        for _, pull in self._pulls.values():
            pull.cancel()
        if self._describe().cache.layout.planes != self._cache.cache.layout.planes:
            log.error("an update changed the engine's KV scales, so no KV can move; restart it")
            model = f"{model}+rescaled-{secrets.token_hex(8)}"
        self._connector.rename(model)

    def open_offers(self) -> None:
        """Open the step's offers. Call it once all of the step's writes are queued."""
        plan, self._plan = self._plan, StepPlan()
        for lease, prompt, tables in plan.offers:
            try:
                offer = self._connector.offer_under(lease, prompt, self._cache.tables(tables))
            except KVTransferError as error:
                log.warning("could not offer %d tokens: %s", len(prompt), error)
                self._report.ended.append((lease, "revoked"))
            else:
                self._offers[lease] = offer
                self._report.opened.append(lease)
        for lease in self._offers.keys() & plan.revocations:
            self._offers[lease].revoke()

    def poll_pulls(self, ended: Collection[str]) -> dict[str, bool]:
        """Cancel the pulls of the ended requests. Return whether each pull that is done succeeded.

        The engine must hold a request's blocks until it has been returned here, even if it ended.
        """
        succeeded = {}
        for request_id, (pull_id, pull) in list(self._pulls.items()):
            if request_id in ended:
                pull.cancel()
            if pull.done():
                result: Receipt | KVTransferError
                try:
                    result = pull.result()
                except KVTransferError as error:
                    result = error
                del self._pulls[request_id]
                self._report.pulled.append((pull_id, result))
                succeeded[request_id] = isinstance(result, Receipt)
        return succeeded

    def take_report(self) -> StepReport | None:
        """Return the answers since the last call, if there are any."""
        report, self._report = self._report, StepReport()
        for lease in [lease for lease, offer in self._offers.items() if offer.done()]:
            report.ended.append((lease, self._offers.pop(lease).wait()))
        if report.pulled:
            report.fallbacks = Counter(self._connector.fallbacks) - self._fallbacks
            self._fallbacks += report.fallbacks
        return report if any(vars(report).values()) else None

    def disconnect(self) -> None:
        """End every registration of the pool, here and in the peers."""
        self._connected = False
        self._connector.close()

    def reconnect(self) -> None:
        if not self._connected:
            self._connector, self._connected, self._model = self._connect(), True, ""
            self._fallbacks.clear()
            if source := self._connector.source:
                self._report.sources.append((self._rank, source))

    def close(self) -> None:
        self._renewals.shutdown(wait=False)
        self._connector.close()
