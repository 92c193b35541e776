"""The destination's side: run each pull on a thread, and clean up after it however it ends."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import lru_cache, partial

import torch

from kvtransfer.cache import PagedCache
from kvtransfer.connector.peers import Peer, Peers
from kvtransfer.connector.pull import DRAIN_SECONDS, Outcome, Receipt
from kvtransfer.connector.reading import Order, Reading, each, reader_of
from kvtransfer.connector.routes import Routes
from kvtransfer.errors import (
    DeadlineExceededError,
    KVTransferError,
    PullCancelledError,
    TicketReplayedError,
)
from kvtransfer.kernels import Kernel
from kvtransfer.model.fingerprint import Fingerprint, mismatch
from kvtransfer.plan import Planner
from kvtransfer.rpc.ticket import Source, Ticket
from kvtransfer.rpc.trust import Trust
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport import Remote
from kvtransfer.transport.credit import POLL_SECONDS

_PULLS = 1024
"""Pulls at once; more wait their turn. Threads are started as needed."""


class Puller:
    def __init__(
        self,
        cache: PagedCache,
        kernel: Kernel,
        routes: Routes,
        trust: Trust,
        peer_timeout: float,
        allow_lossy: bool,
        verify: bool,
    ) -> None:
        self._cache, self._kernel, self._routes = cache, kernel, routes
        self._trust, self._allow_lossy, self._verify = trust, allow_lossy, verify
        self.model = cache.layout.model
        """Whose KV it takes."""
        self._peers = Peers(trust, peer_timeout)
        self._planner = lru_cache(maxsize=256)(self._new_planner)
        self._pulls = ThreadPoolExecutor(_PULLS, "kvtransfer-pull", kernel.attach_thread)
        # Tasks here wait for one another, so none may ever be left in a queue.
        self._calls = ThreadPoolExecutor(1 << 20, "kvtransfer-call", kernel.attach_thread)
        self._deadlines: dict[Outcome, float] = {}
        self._closed = False
        self._lock = threading.Lock()

    def start(self, order: Order, timeout: float, fenced: bool) -> Outcome:
        """A fenced pull writes only after the work that is queued on the caller's stream."""
        outcome, began = Outcome(), time.monotonic()
        fence = self._kernel.fence() if fenced else None
        outcome.announced.add_done_callback(lambda _: self._clean_up(order, outcome))
        with self._lock:
            if self._closed:
                raise PullCancelledError("the connector is closed")
            self._deadlines[outcome] = began + timeout
            try:
                self._pulls.submit(copy_context().run, self._run, order, outcome, fence, began)
            except RuntimeError as error:  # No thread could start, but the task stays queued.
                outcome.fail(error)
        return outcome

    def _run(
        self, order: Order, outcome: Outcome, fence: torch.cuda.Event | None, began: float
    ) -> None:
        try:
            outcome.decide(self._pull(order, outcome, fence, began))
        except Exception as error:
            outcome.fail(error)

    def _pull(
        self, order: Order, outcome: Outcome, fence: torch.cuda.Event | None, began: float
    ) -> Receipt:
        self.check_model(order.ticket)
        order.ticket.check_matches(self.model, order.prompt_digest)
        with self._peers.use(order.ticket.sources) as peers:
            if strangers := [peer for peer in peers if not peer.connected]:
                self._connect(strangers, order.ticket, outcome)
            planner = self._planner(*(peer.remote for peer in peers))
            if fence is not None:
                fence.synchronize()  # Earlier work on these blocks must not run after we write.
            reading = Reading(order, outcome, peers, self._calls, self._verify)
            return reading.run(planner, self._cache, self._kernel, began)

    def check_model(self, ticket: Ticket) -> None:
        """Refuse a ticket for another model. Only its source can say which fields differ."""
        ticket.check_trusted(self._trust)
        if ticket.model == (ours := self.model):
            return
        (config, _, tags), fields = Fingerprint.parse(ours), {}
        if (theirs := Fingerprint.parse(ticket.model)).config != config or theirs.tags != tags:
            with suppress(KVTransferError), self._peers.use(ticket.sources[:1]) as [peer]:
                described = peer.call("Describe", pb.DescribeRequest(), pb.Description, False)
                fields = dict(described.layout.config)
        raise mismatch(ticket.model, ours, fields, self._cache.layout.config)

    def _connect(self, peers: list[Peer], ticket: Ticket, outcome: Outcome) -> None:
        """Mapping a pool, or waiting for a transport that will not work, can outlast a lease."""
        connect = partial(Peer.connect, routes=self._routes)
        connecting = self._calls.submit(each, self._calls, connect, peers, outcome.fail)
        while wait([connecting], max(ticket.ttl / 4, POLL_SECONDS)).not_done:
            self._calls.submit(self.renew, ticket)
        connecting.result()

    def _new_planner(self, *remotes: Remote) -> Planner:
        """It compares only geometries. Either side may be renamed, so each claim checks models."""
        layouts = [replace(remote.layout, model=self._cache.layout.model) for remote in remotes]
        return Planner(layouts, self._cache.layout, allow_lossy=self._allow_lossy)

    def _clean_up(self, order: Order, outcome: Outcome) -> None:
        # A replay has given back any share that it got, and must not end the first pull's.
        if not isinstance(outcome.announced.result(), Receipt | TicketReplayedError):
            self.release(order.ticket, order.readers.pull_id, order.rank)
        self._deadlines.pop(outcome, None)

    def renew(self, ticket: Ticket) -> None:
        def renew(source: Source) -> None:
            with self._peers.use([source]) as [peer]:
                peer.call("Renew", pb.RenewRequest(reader=reader_of(source)), pb.Watermark)

        ticket.check_trusted(self._trust)
        each(self._calls, renew, ticket.sources)

    def release(self, ticket: Ticket, pull: bytes = b"", rank: int = 0) -> None:
        """In the background. A lease that this does not reach expires by itself."""

        def release(source: Source) -> None:
            with suppress(KVTransferError), self._peers.use([source]) as [peer]:
                peer.call("Release", reader_of(source, pull, rank), pb.Ack, patient=False)

        with suppress(KVTransferError, RuntimeError):  # Not ours to dial, or we have closed.
            ticket.check_trusted(self._trust)
            for source in ticket.sources:
                self._calls.submit(release, source)

    def sweep(self) -> None:
        now = time.monotonic()
        for outcome, deadline in self._deadlines.copy().items():
            if now >= deadline:
                outcome.decide(DeadlineExceededError("the pull reached its timeout"))
        self._peers.sweep()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for outcome in self._deadlines.copy():
            outcome.decide(PullCancelledError("the connector was closed"))
        wait([outcome.announced for outcome in self._deadlines.copy()], DRAIN_SECONDS)
        self._routes.close()  # Ends the writes that did not drain.
        self._pulls.shutdown()
        self._calls.shutdown()
        self._peers.sweep(everyone=True)
