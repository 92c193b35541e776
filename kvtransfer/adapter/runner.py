"""One rank of an engine: it carries out its scheduler's plans on a real connector."""

import logging
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from kvtransfer.adapter.base import Tables
from kvtransfer.adapter.ranks import RankInfo, StateCopy, StepPlan, StepReport
from kvtransfer.cache import PagedCache
from kvtransfer.connector import Offer, Pull, Receipt
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.errors import KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.layout import Group
from kvtransfer.plan.selection import ABSENT

_IDLE_SECONDS = 0.001
"""How long an idle step waits for a pull to end. New requests are seen only between steps."""
_RENEWALS = 1024
"""The most renewals at once, so that a silent source delays no other. Threads start as needed."""

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """Where a group of the layout gets its block table from."""

    group: int
    """The engine's number for it."""
    split: int = 1
    """How many blocks the kernels, and so the layout, make of each of the scheduler's."""


@dataclass(frozen=True)
class RankCache:
    """One rank's cache, as an integration describes it."""

    cache: PagedCache
    groups: Mapping[int, Group]
    """The groups with layers on this rank, by the engine's numbers, in its scheduler's tokens."""
    origins: Sequence[Origin]
    """One for each group of the layout. Layers with unlike rows may share a table."""

    def tables(self, tables: Tables) -> Tables:
        """Translate the scheduler's block tables into the layout's."""
        ours = [(np.array(tables[n], np.int64)[:, None], split) for n, split in self.origins]
        return [
            np.where(t == ABSENT, ABSENT, t * split + np.arange(split)).ravel().tolist()
            for t, split in ours
        ]

    @torch.inference_mode()
    def copy_states(self, copies: Sequence[StateCopy]) -> None:
        """Queue the copies on the engine's stream."""
        blocks = {group: (source, target) for group, source, target in copies}
        for number, (plane, *_) in self.cache.layout.tensors.items():
            if pair := blocks.get(self.origins[plane.group].group):
                self.cache.tensors[number][pair[1]] = self.cache.tensors[number][pair[0]]


@dataclass
class _Filling:
    """An offer whose tokens this step writes."""

    offer: Offer
    tokens: range
    piece: int
    copies: Sequence[StateCopy]
    layers: int = 0
    """The layers in which they have been published."""


class RankRunner:
    """Carries out the scheduler's plans on one rank's connector.

    In each step the engine calls `start_step`, `on_layer` if it can, `end_step`, `poll_pulls` and
    `take_report`. `describe` describes the cache again, as it is now, and `connect` opens a
    connector on it.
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
        self._fills: list[_Filling] = []
        groups, planes = cache.cache.layout.groups, cache.cache.layout.planes
        rows = [each.row_bytes for each in planes if not groups[each.group].state]
        self._row_bytes = sum(rows) / len({each.layer for each in planes})
        """A token's bytes in a layer, on average."""
        self._has_state = len(rows) < len(planes)
        self._report, self._fallbacks = StepReport(), Counter[str]()
        self._pull_ended = threading.Event()
        self._begun = self._ended = 0
        """The numbers of the last forward pass that began, and of the last that ended."""
        self._has_failed = False
        self._renewals = ThreadPoolExecutor(_RENEWALS, "kvtransfer-renew")

    def info(self) -> RankInfo:
        return RankInfo(self._cache.cache.layout, self._cache.groups, self._connector.source)

    def start_step(self, plan: StepPlan) -> None:
        """Open the step's offers and start its pulls. Call it before the forward pass."""
        if plan.model != self._model:
            self._rename(plan.model)
        for lease, prompt, tables in plan.offers:
            self._open(lease, prompt, tables)
        self._count_passes(plan.passes)
        for lease in self._offers if self._has_failed else self._offers.keys() & plan.revocations:
            self._offers[lease].revoke()
        fills = (fill for fill in plan.fills if fill.lease in self._offers)
        self._fills = [_Filling(self._offers[each.lease], *each[1:]) for each in fills]
        for request_id, tables, keywords in plan.pulls:
            self._pulls[request_id] = keywords["readers"].pull_id, self._pull(tables, keywords)
        if self._rank == 0:
            for ticket in plan.renewals:  # A renewal that fails leaves its pull to say why.
                self._renewals.submit(self._connector.renew, ticket)
            for ticket in plan.releases:
                self._connector.release(ticket)
            for mismatch in plan.mismatches:
                self._renewals.submit(self._connector.log_mismatch, *mismatch)
        if plan.waits and self._pulls:
            self._pull_ended.wait(_IDLE_SECONDS)
        self._pull_ended.clear()

    def _count_passes(self, scheduled: int) -> None:
        """Notice a forward pass that never ended. An engine may run later steps before it stops.

        Their watermarks would cover its tokens, and the prefix cache has its blocks already.
        """
        skipped = self._ended < self._begun or scheduled > self._begun + 1
        if skipped and not self._has_failed:
            log.error("a step of the engine failed, so none of its KV will be offered any more")
            self._has_failed = True
        self._begun = scheduled

    def _open(self, lease: bytes, prompt: Prompt, tables: Tables) -> None:
        try:
            offer = self._connector.offer_under(lease, prompt, self._cache.tables(tables))
        except KVTransferError as error:
            log.warning("could not offer %d tokens: %s", len(prompt), error)
            self._report.ended.append((lease, "revoked"))
        else:
            self._offers[lease] = offer
            self._report.opened.append(lease)

    def _pull(self, tables: Tables, keywords: dict[str, Any]) -> Pull | Future[Receipt]:
        """Start a pull. One that is refused at once is reported like any that fails."""
        try:
            blocks = self._cache.tables(tables)
            pull = self._connector.pull(blocks=blocks, rank=self._rank, **keywords)
        except KVTransferError as error:
            refused = Future[Receipt]()
            refused.set_exception(error)
            return refused
        pull.add_done_callback(lambda _: self._pull_ended.set())
        return pull

    def _rename(self, model: str) -> None:
        """Follow a change of the weights. A quantised cache's scales are among them."""
        self._model = model
        for _, pull in self._pulls.values():
            pull.cancel()
        if self._describe().cache.layout.planes != self._cache.cache.layout.planes:
            log.error("an update changed the engine's KV scales, so no KV can move; restart it")
            model = f"{model}+rescaled-{secrets.token_hex(8)}"
        self._connector.rename(model)

    def on_layer(self, layers: int) -> None:
        """Note that the step's writes to the model's layers below `layers` are queued."""
        for fill in self._fills:
            news = (layers - fill.layers) * len(fill.tokens) * self._row_bytes
            if news >= fill.piece > 0:
                # State moves with the last token, and is final only once the step has ended.
                stop = min(fill.tokens.stop, fill.offer.ticket.tokens - self._has_state)
                fill.offer.advance(stop, layers=layers)
                fill.layers = layers

    def end_step(self) -> None:
        """Note that all of the step's writes are queued. Never call it for a step that failed."""
        fills, self._fills, self._ended = self._fills, [], self._begun
        for fill in fills:
            if fill.copies and not fill.offer.done():  # Or its blocks may be another's by now.
                self._cache.copy_states(fill.copies)
            fill.offer.advance(fill.tokens.stop)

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
                self._pull_ended.set()  # The next step may be the one that delivers this result.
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
