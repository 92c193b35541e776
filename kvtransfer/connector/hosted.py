"""What a connector does only for a daemon or an engine of ours. None of it is public."""

import logging
from collections.abc import Sequence
from typing import Any

from kvtransfer.cache import PagedCache
from kvtransfer.connector.connector import Connector
from kvtransfer.connector.source.service import Offer
from kvtransfer.errors import KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.plan import Blocks
from kvtransfer.rpc.server import Service
from kvtransfer.rpc.ticket import Source, Ticket

log = logging.getLogger(__name__)


class HostedConnector(Connector):
    """A connector inside a daemon or an engine.

    Args:
        services: They share its gRPC port.
        fence_pulls: Whether a pull waits for the device's queued work. Pass False only if the
            engine never gives a pull blocks that such work may still read or write.
    """

    def __init__(
        self,
        cache: PagedCache,
        services: Sequence[Service] = (),
        fence_pulls: bool = True,
        **options: Any,
    ) -> None:
        self._services, self._fence_pulls = services, fence_pulls
        super().__init__(cache, **options)

    @property
    def source(self) -> Source | None:
        """This connector's part of every ticket, less lease and signature, if it listens."""
        return self._lease_service.source(self._address) if self._address else None

    def offer_under(self, lease: bytes, prompt: Prompt, blocks: Blocks) -> Offer:
        """Offer under a lease id of the scheduler's, which writes the ticket before its ranks run.

        The id is 16 random bytes, and is never used again.
        """
        return self._offer(lease, prompt, blocks)

    def rename(self, model: str) -> None:
        """Offer and pull under this fingerprint from now on, as the engine has new weights."""
        self._pull_manager.model = model
        self._lease_service.rename(model)

    def log_mismatch(self, warning: str, ticket: Ticket) -> None:
        """Log how a ticket's model differs from ours. It may have to ask the ticket's source."""
        try:
            self._pull_manager.check_model(ticket)
        except KVTransferError as error:
            log.warning("%s (%s): %s", warning, error.reason, error)

    def drain(self) -> None:
        """Fail gRPC health checks from now on. Offers and pulls go on as before."""
        if self._server:
            self._server.drain()
