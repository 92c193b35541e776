"""Starts pulls on the progress loop, connects them to their sources, and cleans up after them."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

import torch

from kvtransfer.connector.reader.connections import SourceConnection, SourceConnections
from kvtransfer.connector.reader.leases import Share
from kvtransfer.connector.reader.pull import DRAIN_SECONDS, PullState, Receipt
from kvtransfer.connector.reader.task import PullSpec, PullTask
from kvtransfer.errors import (
    DeadlineExceededError,
    KVTransferError,
    PullCancelledError,
    TicketReplayedError,
)
from kvtransfer.layout import KVLayout
from kvtransfer.model.fingerprint import Fingerprint, mismatch
from kvtransfer.native import leases
from kvtransfer.plan import Planner
from kvtransfer.rpc.ticket import MAX_SOURCES, Source, Ticket
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport import SourceInfo, TransportManager

_SHORTEST_RENEWAL = 0.05
_SECOND_RELEASE = 1.0


class PullManager:
    """All of one connector's pulls. Any thread may call it, but only the loop calls `sweep`."""

    def __init__(self, transports: TransportManager, allow_lossy: bool, verifies: bool) -> None:
        context = self._context = transports.context
        self._transports, self._loop, self._verifies = transports, context.loop, verifies
        self.model = context.cache.layout.model
        """The fingerprint of the model whose KV it takes."""
        # A thread for each source that is being connected to or closed, and none for a pull.
        attach = context.kernel.attach_thread
        self._threads = ThreadPoolExecutor(MAX_SOURCES, "kvtransfer-connect", attach)
        self._fences = ThreadPoolExecutor(1, "kvtransfer-fence", attach)
        self._connections = SourceConnections(transports, self._threads, verifies)
        self._planner = lru_cache(256)(partial(_planner, context.cache.layout, allow_lossy))
        self._deadlines: dict[PullState, float] = {}
        self._closed = False
        self._lock = threading.Lock()

    def start(self, spec: PullSpec, timeout: float, fenced: bool) -> PullState:
        """Start a pull. If `fenced`, it writes only after the caller's queued device work."""
        state, began = PullState(partial(self._clean_up, spec)), time.monotonic()
        fence = self._context.kernel.fence() if fenced else None
        with self._lock:
            if self._closed:
                raise PullCancelledError("the connector is closed")
            self._deadlines[state] = began + timeout
        task = self._loop.start(self._run(spec, state, fence, began))
        state.assist = partial(self._context.workers.assist, task)
        return state

    async def _run(
        self, spec: PullSpec, state: PullState, fence: torch.cuda.Event | None, began: float
    ) -> None:
        """Check the ticket, connect, plan, read, and decide."""
        try:
            await self.check_model(spec.ticket)
            spec.ticket.check_matches(self.model, spec.prompt_digest)
            with self._connections.use(spec.ticket.sources) as peers:
                if not all(peer.connected for peer in peers):
                    await self._connect(peers, spec.ticket, state.fail)
                planner = self._planner(*(peer.remote for peer in peers))
                if fence is not None:  # Earlier work on these blocks must not run after we write.
                    await self._loop.offload(self._fences, fence.synchronize)
                task = PullTask(self._context, spec, state, peers, planner, self._verifies)
                receipt = await task.run(began)
            state.decide(receipt)
        except Exception as error:
            state.fail(error)

    async def check_model(self, ticket: Ticket) -> None:
        """Refuse a ticket for another model. Only its source can say which fields differ."""
        ticket.check_trusted(self._context.trust)
        if ticket.model == (ours := self.model):
            return
        (config, _, tags), fields = Fingerprint.parse(ours), {}
        if (theirs := Fingerprint.parse(ticket.model)).config != config or theirs.tags != tags:
            with suppress(KVTransferError), self._connections.use(ticket.sources[:1]) as [peer]:
                fields = dict(
                    (await peer.ask("Describe", pb.DescribeRequest(), False)).layout.config
                )
        raise mismatch(ticket.model, ours, fields, self._context.cache.layout.config)

    async def layouts_of(self, ticket: Ticket) -> list[KVLayout]:
        """Return the layouts of a ticket's sources, without spending it."""
        ticket.check_trusted(self._context.trust)
        with self._connections.use(ticket.sources) as peers:
            if not all(peer.connected for peer in peers):
                await self._connect(peers, ticket, lambda _: None)
            return [peer.remote.layout for peer in peers]

    async def _connect(
        self,
        peers: Sequence[SourceConnection],
        ticket: Ticket,
        on_error: Callable[[BaseException], object],
    ) -> None:
        """Connect to new sources. That can outlast a lease, so renew the ticket meanwhile."""

        async def connect(peer: SourceConnection) -> None:
            await self._connections.connect(peer)

        connecting = self._loop.spawn(self._loop.gather([*map(connect, peers)], on_error))
        while not await self._loop.wait(connecting, max(ticket.ttl / 4, _SHORTEST_RENEWAL)):
            self._loop.spawn(self.renew(ticket))
        await connecting

    def _clean_up(self, spec: PullSpec, state: PullState) -> None:
        # A replay has given back any share that it got, and must not end the first pull's.
        if not isinstance(state.outcome, Receipt | TicketReplayedError):
            self.release(spec.ticket, spec.readers.pull_id, spec.rank)
        self._deadlines.pop(state, None)

    async def renew(self, ticket: Ticket) -> None:
        async def renew(source: Source) -> None:
            with self._connections.use([source]) as [peer]:
                await peer.ask("Renew", pb.RenewRequest(reader=source.reader()))

        ticket.check_trusted(self._context.trust)
        await self._loop.gather([*map(renew, ticket.sources)])

    def release(self, ticket: Ticket, pull: bytes = b"", rank: int = 0) -> None:
        """Give a ticket back in the background. A lease that this misses expires by itself."""

        async def release(source: Source) -> None:
            with suppress(KVTransferError), self._connections.use([source]) as [peer]:
                if peer.connected:
                    share = Share(source, peer.remote.layout, 0, (pull, rank, 0), ("", b""))
                    await peer.leases.call(leases.RELEASE, share)
                else:
                    await peer.ask("Release", source.reader(pull, rank), False)

        def release_all() -> None:
            for source in ticket.sources:
                self._loop.spawn(release(source))

        with suppress(KVTransferError):  # Not ours to dial, or we have closed.
            ticket.check_trusted(self._context.trust)
            self._loop.post(release_all)
            if ticket.sources[0].opening:  # Its lease may not be there yet.
                self._loop.post(partial(self._loop.later, _SECOND_RELEASE, release_all))

    def sweep(self) -> None:
        """End the pulls that are past their timeouts, and close unused connections."""
        now = time.monotonic()
        for state, deadline in self._deadlines.copy().items():
            if now >= deadline:
                state.decide(DeadlineExceededError("the pull reached its timeout"))
        self._connections.sweep()

    def close(self) -> None:
        """Cancel and drain the pulls, and end the loop."""
        with self._lock:
            self._closed = True
        for state in self._deadlines.copy():
            state.decide(PullCancelledError("the connector was closed"))
        wait([state.drained for state in self._deadlines.copy()], DRAIN_SECONDS)
        self._transports.close()  # Ends the writes that did not drain.
        self._loop.close()
        self._connections.sweep(everyone=True)
        self._threads.shutdown()
        self._fences.shutdown()


def _planner(ours: KVLayout, allow_lossy: bool, *remotes: SourceInfo) -> Planner:
    """Make a planner that ignores fingerprints, which may change. Each claim checks them."""
    layouts = [replace(remote.layout, model=ours.model) for remote in remotes]
    return Planner(layouts, ours, allow_lossy=allow_lossy)
