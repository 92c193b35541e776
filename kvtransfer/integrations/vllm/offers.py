"""The scheduler's side of an offer: it writes the ticket, and pins the blocks.

vLLM takes a request's blocks back when it ends, when it is preempted, and when a window moves on.
A lease holds a reference of its own to each, so none of that can touch what a peer reads.
"""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvtransfer.integrations.vllm.layouts import Tables
from kvtransfer.integrations.vllm.messages import Introduction, OfferOrder, Orders, Report
from kvtransfer.integrations.vllm.metrics import Tally
from kvtransfer.integrations.vllm.updates import Weights
from kvtransfer.keys import Prompt
from kvtransfer.plan.selection import ABSENT
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Trust


def tables_of(blocks: Any) -> Tables:
    """vLLM fills the places that have left a window with its null block."""
    return [[ABSENT if each.is_null else each.block_id for each in row] for row in blocks.blocks]


@dataclass
class _Lease:
    ticket: Ticket
    pinned: list[Any]
    on_open: Callable[[Ticket], object] | None
    opened: int = 0
    endings: list[str] = field(default_factory=list)


class Offers:
    def __init__(
        self,
        manager: Any,
        ranks: Sequence[Introduction],
        weights: Weights,
        trust: Trust,
        tally: Tally,
    ) -> None:
        self._manager, self._weights, self._trust, self._tally = manager, weights, trust, tally
        self._sources = [rank.source for rank in ranks if rank.source]
        self._leases: dict[bytes, _Lease] = {}
        self._orders: list[OfferOrder] = []
        self._revocations: list[bytes] = []

    def __len__(self) -> int:
        return len(self._leases)

    def open(
        self, request_id: str, prompt: Prompt, on_open: Callable[[Ticket], object] | None = None
    ) -> Ticket:
        """The ticket is good once every rank has run the next orders, and `on_open` hears that."""
        lease, blocks = secrets.token_bytes(16), self._manager.get_blocks(request_id)
        sources = tuple(replace(source, lease=lease) for source in self._sources)
        ticket = Ticket(self._weights.model, prompt.digest, len(prompt), sources).signed(
            self._trust
        )
        pinned = [block for row in blocks.blocks for block in row if not block.is_null]
        self._manager.block_pool.touch(pinned)
        self._leases[lease] = _Lease(ticket, pinned, on_open)
        self._orders.append(OfferOrder(lease, prompt, tables_of(blocks)))
        return ticket

    def revoke(self, ticket: Ticket) -> None:
        """From any thread."""
        if (lease := ticket.sources[0].lease) in self._leases:
            self._revocations.append(lease)

    def order(self, orders: Orders) -> None:
        orders.offers, self._orders = self._orders, []
        while self._revocations:
            orders.revocations.append(self._revocations.pop())

    def hear(self, report: Report) -> None:
        for rank, source in report.sources:
            self._sources[rank] = source
        for name in report.opened:
            lease = self._leases[name]
            lease.opened += 1
            if lease.opened == len(self._sources) and lease.on_open:
                lease.on_open(lease.ticket)
        for name, ending in report.ended:
            lease = self._leases[name]
            lease.endings.append(ending)
            if len(lease.endings) == len(self._sources):
                # The tail first, so that it is evicted before the prefix that it continues.
                self._manager.block_pool.free_blocks(reversed(self._leases.pop(name).pinned))
                self._tally.count("offers", max(lease.endings, key="released".__ne__))
