"""The half in each rank: it carries out the scheduler's orders on a Connector, and never waits."""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvtransfer.connector import Offer, Pull
from kvtransfer.connector.hosted import HostedConnector
from kvtransfer.errors import KVTransferError
from kvtransfer.integrations.vllm.layouts import Translation
from kvtransfer.integrations.vllm.messages import Introduction, Orders, Report
from kvtransfer.integrations.vllm.settings import Settings
from kvtransfer.rpc.ticket import Ticket

_RENEWALS = 1024
"""At once, so that a silent source keeps no other's waiting. Threads are started as needed."""
_NOT_CONNECTORS = {"host", "advertise_host", "store", "store_timeout", "weights_id", "adapter_ids"}

log = logging.getLogger(__name__)


class Rank:
    """`describe` translates the cache again, as it is now."""

    def __init__(
        self,
        config: Any,
        settings: Settings,
        cache: Translation,
        describe: Callable[[], Translation],
        rank: int,
        fence_pulls: bool,
    ) -> None:
        self._cache, self._describe, self._rank = cache, describe, rank
        address = settings.address(config, rank)
        self._connect = partial(
            HostedConnector,
            cache.cache,
            listen=str(address) if settings.offers(config.kv_transfer_config) else None,
            advertise_host=settings.advertised(config),
            data_port=address.port + 1,
            fence_pulls=fence_pulls,
            **settings.model_dump(exclude=_NOT_CONNECTORS),
        )
        self._connector, self._connected = self._connect(), True
        self._model = cache.cache.layout.model
        self._offers: dict[bytes, Offer] = {}
        self._pulls: dict[str, Pull] = {}
        self._refused: dict[str, KVTransferError] = {}
        self._orders, self._report, self._fallbacks = Orders(), Report(), Counter[str]()
        self._renewals = ThreadPoolExecutor(_RENEWALS, "kvtransfer-renew")

    def introduce(self) -> Introduction:
        return Introduction(self._cache.cache.layout, self._cache.groups, self._connector.source)

    def begin(self, orders: Orders) -> None:
        """All but the offers, which may be of tokens that this step has yet to compute."""
        self._orders = orders
        if orders.model != self._model:
            self._rename(orders.model)
        for order in orders.pulls:
            try:
                self._pulls[order.request_id] = self._connector.pull(
                    order.ticket,
                    order.prompt,
                    self._cache.tables(order.tables),
                    start=order.tokens.start,
                    stop=order.tokens.stop,
                    readers=order.readers,
                    rank=self._rank,
                    timeout=order.timeout,
                )
            except KVTransferError as error:
                self._refused[order.request_id] = error
        if self._rank == 0:
            for ticket in orders.renewals:  # One that fails leaves its pull to say why.
                self._renewals.submit(self._connector.renew, ticket)
            for ticket in orders.releases:
                self._connector.release(ticket)
            for mismatch in orders.mismatches:
                self._renewals.submit(self._explain, *mismatch)

    def _rename(self, model: str) -> None:
        """The weights have changed. A quantised cache's scales are among them."""
        self._model = model
        for pull in self._pulls.values():
            pull.cancel()
        if self._describe().cache.layout.planes != self._cache.cache.layout.planes:
            log.error("the update changed the cache's scales, so no KV can move; restart vLLM")
            model = f"{model}+rescaled-{secrets.token_hex(8)}"
        self._connector.rename(model)

    def _explain(self, request_id: str, ticket: Ticket) -> None:
        try:
            self._connector.check_model(ticket)
        except KVTransferError as error:
            log.warning("request %s got no KV (%s): %s", request_id, error.reason, error)

    def offer(self) -> None:
        """Call it once all of the step's writes are queued, for the offers wait for those."""
        orders, self._orders = self._orders, Orders()
        for order in orders.offers:
            try:
                tables = self._cache.tables(order.tables)
                offer = self._connector.offer_under(order.lease, order.prompt, tables)
            except KVTransferError as error:
                log.warning("could not offer %d tokens: %s", len(order.prompt), error)
                self._report.ended.append((order.lease, "revoked"))
            else:
                self._offers[order.lease] = offer
                self._report.opened.append(order.lease)
        for lease in self._offers.keys() & orders.revocations:
            self._offers[lease].revoke()

    def results(self, finished: Collection[str]) -> KVConnectorTransferResults:
        """The pulls that can write no more. vLLM holds a finished request's blocks until then.

        A failure names the request. Naming its blocks would stop an engine with several groups.
        """
        failed, self._refused, results = self._refused, {}, KVConnectorTransferResults()
        for request_id, pull in list(self._pulls.items()):
            if request_id in finished:
                pull.cancel()
            if pull.done():
                del self._pulls[request_id]
                results.finished_recving.add(request_id)
                try:
                    self._report.pulled.append((request_id, pull.result()))
                except KVTransferError as error:
                    failed[request_id] = error
        for request_id, failure in failed.items():
            log.warning("request %s got no KV (%s): %s", request_id, failure.reason, failure)
            self._report.pulled.append((request_id, failure.reason))
        results.finished_recving.update(failed)
        results.failed_recving.update(failed)
        return results

    def report(self) -> Report | None:
        report, self._report = self._report, Report()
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
