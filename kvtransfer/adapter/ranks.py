"""An engine's ranks, as its scheduler uses them.

The scheduler has no cache of its own. It calls a `RankGroup` as it would call a connector, and the
group turns those calls into one `StepPlan` for each step. In each rank runner.py carries that out
on the real connector, and answers with a `StepReport`. The engine carries both messages.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any, NamedTuple

from kvtransfer.adapter.base import Tables
from kvtransfer.adapter.status import Counters
from kvtransfer.connector import Readers, Receipt
from kvtransfer.errors import KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.layout import Group, KVLayout
from kvtransfer.rpc.ticket import Source, Ticket
from kvtransfer.rpc.trust import Trust


@dataclass(frozen=True)
class RankInfo:
    """What each rank tells the scheduler once, at start-up."""

    layout: KVLayout
    groups: Mapping[int, Group]
    source: Source | None
    """The rank's part of every ticket, if it listens."""


def groups_of(ranks: Sequence[RankInfo]) -> dict[int, Group]:
    """Return all of the engine's groups. A pipeline stage has only those of its own layers."""
    return {number: group for rank in ranks for number, group in rank.groups.items()}


class StateCopy(NamedTuple):
    """A copy of a state, from the block that a step writes to the one that was offered."""

    group: int
    source: int
    target: int


class Fill(NamedTuple):
    """The tokens of an offer that are written once a step has run."""

    lease: bytes
    tokens: range
    piece: int
    """The bytes of layers for which the watermark may also rise within the step. 0 is never."""
    copies: Sequence[StateCopy] = ()
    """What each rank copies once the step has run, before the watermark rises."""


@dataclass
class StepPlan:
    """What the scheduler asks of its ranks in one step."""

    model: str = ""
    """The fingerprint of the weights that the step runs on."""
    passes: int = 0
    """How many forward passes the engine has scheduled, with this step's if it has one."""
    offers: list[tuple[bytes, Prompt, Tables]] = field(default_factory=list)
    fills: list[Fill] = field(default_factory=list)
    revocations: list[bytes] = field(default_factory=list)
    pulls: list[tuple[str, Tables, dict[str, Any]]] = field(default_factory=list)
    """Each request, its blocks, and the other keywords of `Connector.pull`."""
    renewals: list[Ticket] = field(default_factory=list)
    releases: list[Ticket] = field(default_factory=list)
    mismatches: list[tuple[str, Ticket]] = field(default_factory=list)
    """Tickets for another model. A rank finds out what differs, and logs it."""
    waits: bool = False
    """Whether the engine has only pulls to wait for, so that the step may wait a moment for one."""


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
        self.filled = 0
        """The tokens that the plans so far fill."""
        self.opened = Future[bool]()
        """True once every rank serves the lease, or False if one could not."""
        self.openings, self.endings = 0, list[str]()

    @property
    def is_full(self) -> bool:
        return self.filled == self.ticket.tokens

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

    def offer(self, model: str, prompt: Prompt, tables: Tables, early: bool) -> GroupOffer:
        """Write the ticket now, for a lease that each rank opens as it starts the next plan.

        An `early` ticket may go to a reader before that.
        """
        lease = secrets.token_bytes(16)
        sources = tuple(replace(source, lease=lease, opening=early) for source in self._sources)
        ticket = Ticket(model, prompt.digest, len(prompt), sources).signed(self._trust)
        self._plan.offers.append((lease, prompt, tables))
        offer = self._offers[lease] = GroupOffer(ticket, lambda: self._revocations.put(lease))
        return offer

    def fill(
        self, offer: GroupOffer, tokens: int, piece: int = 0, copies: Sequence[StateCopy] = ()
    ) -> None:
        """Have the offer's watermark rise to `tokens` in the next step."""
        if tokens > offer.filled:
            lease = offer.ticket.sources[0].lease
            self._plan.fills.append(Fill(lease, range(offer.filled, tokens), piece, copies))
            offer.filled = tokens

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
