"""Runs pulls. `PullManager` gives each a thread and cleans up, and `PullTask` does the steps."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import TypeVar

import torch

from kvtransfer.cache import PagedCache
from kvtransfer.connector.reader.connections import SourceConnection, SourceConnections
from kvtransfer.connector.reader.pull import DRAIN_SECONDS, PullState, Readers, Receipt
from kvtransfer.errors import (
    DeadlineExceededError,
    KVTransferError,
    PullCancelledError,
    TicketReplayedError,
)
from kvtransfer.kernels import Kernel
from kvtransfer.layout import Ints
from kvtransfer.model.fingerprint import Fingerprint, mismatch
from kvtransfer.plan import Move, Planner, Watermark, check_tables
from kvtransfer.rpc.codec import ints_from_bytes, watermark_from_proto, watermark_to_proto
from kvtransfer.rpc.ticket import Source, Ticket
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport import Claim, Sink, SourceInfo
from kvtransfer.transport.chunks.checksums import verify
from kvtransfer.transport.chunks.credit import POLL_SECONDS
from kvtransfer.transport.manager import TransportManager

_PULLS = 1024
"""The most pulls at once; more wait their turn. Threads are started as needed."""
_RENEW_SECONDS = 0.5
"""The longest time between renewals, which also test that a peer lives."""

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class PullSpec:
    """What one destination rank was asked to pull."""

    ticket: Ticket
    prompt_digest: bytes
    """The digest of the prompt that the reader believes it pulls."""
    length: int
    tokens: range
    tables: Sequence[Ints]
    readers: Readers
    rank: int


class PullManager:
    def __init__(self, transports: TransportManager, allow_lossy: bool, verify: bool) -> None:
        context, kernel = transports.context, transports.context.kernel
        self._cache, self._kernel, self._trust = context.cache, kernel, context.trust
        self._transports, self._allow_lossy, self._verify = transports, allow_lossy, verify
        self.model = context.cache.layout.model
        """The fingerprint of the model whose KV it takes."""
        self._connections = SourceConnections(context.trust, context.peer_timeout)
        self._planner = lru_cache(maxsize=256)(self._new_planner)
        self._pulls = ThreadPoolExecutor(_PULLS, "kvtransfer-pull", kernel.attach_thread)
        # Tasks here wait for one another, so none may ever be left in a queue.
        self._calls = ThreadPoolExecutor(1 << 20, "kvtransfer-call", kernel.attach_thread)
        self._deadlines: dict[PullState, float] = {}
        self._closed = False
        self._lock = threading.Lock()

    def start(self, spec: PullSpec, timeout: float, fenced: bool) -> PullState:
        """Start a pull. If `fenced`, it writes only after the caller's queued device work."""
        state, began = PullState(), time.monotonic()
        fence = self._kernel.fence() if fenced else None
        state.drained.add_done_callback(lambda _: self._clean_up(spec, state))
        with self._lock:
            if self._closed:
                raise PullCancelledError("the connector is closed")
            self._deadlines[state] = began + timeout
            try:
                self._pulls.submit(copy_context().run, self._run, spec, state, fence, began)
            except RuntimeError as error:  # No thread could start, but the task stays queued.
                state.fail(error)
        return state

    def _run(
        self, spec: PullSpec, state: PullState, fence: torch.cuda.Event | None, began: float
    ) -> None:
        """Run a pull on its own thread: check the ticket, connect, plan, read, and decide."""
        try:
            self.check_model(spec.ticket)
            spec.ticket.check_matches(self.model, spec.prompt_digest)
            with self._connections.use(spec.ticket.sources) as peers:
                if new := [peer for peer in peers if not peer.connected]:
                    self._connect(new, spec.ticket, state)
                planner = self._planner(*(peer.remote for peer in peers))
                if fence is not None:
                    fence.synchronize()  # Earlier work on these blocks must not run after we write.
                task = PullTask(spec, state, peers, self._calls, self._verify)
                receipt = task.run(planner, self._cache, self._kernel, began)
            state.decide(receipt)
        except Exception as error:
            state.fail(error)

    def check_model(self, ticket: Ticket) -> None:
        """Refuse a ticket for another model. Only its source can say which fields differ."""
        ticket.check_trusted(self._trust)
        if ticket.model == (ours := self.model):
            return
        (config, _, tags), fields = Fingerprint.parse(ours), {}
        if (theirs := Fingerprint.parse(ticket.model)).config != config or theirs.tags != tags:
            with suppress(KVTransferError), self._connections.use(ticket.sources[:1]) as [peer]:
                described = peer.call("Describe", pb.DescribeRequest(), pb.Description, False)
                fields = dict(described.layout.config)
        raise mismatch(ticket.model, ours, fields, self._cache.layout.config)

    def _connect(self, peers: list[SourceConnection], ticket: Ticket, state: PullState) -> None:
        """Connect to new sources. That can outlast a lease, so renew the ticket meanwhile."""
        connect = partial(SourceConnection.connect, transports=self._transports)
        connecting = self._calls.submit(_run_all, self._calls, connect, peers, state.fail)
        while wait([connecting], max(ticket.ttl / 4, POLL_SECONDS)).not_done:
            self._calls.submit(self.renew, ticket)
        connecting.result()

    def _new_planner(self, *remotes: SourceInfo) -> Planner:
        """Make a planner that ignores fingerprints, which may change. Each claim checks them."""
        layouts = [replace(remote.layout, model=self._cache.layout.model) for remote in remotes]
        return Planner(layouts, self._cache.layout, allow_lossy=self._allow_lossy)

    def _clean_up(self, spec: PullSpec, state: PullState) -> None:
        # A replay has given back any share that it got, and must not end the first pull's.
        if not isinstance(state.drained.result(), Receipt | TicketReplayedError):
            self.release(spec.ticket, spec.readers.pull_id, spec.rank)
        self._deadlines.pop(state, None)

    def renew(self, ticket: Ticket) -> None:
        def renew(source: Source) -> None:
            with self._connections.use([source]) as [peer]:
                peer.call("Renew", pb.RenewRequest(reader=source.reader()), pb.Watermark)

        ticket.check_trusted(self._trust)
        _run_all(self._calls, renew, ticket.sources)

    def release(self, ticket: Ticket, pull: bytes = b"", rank: int = 0) -> None:
        """Give a ticket back in the background. A lease that this misses expires by itself."""

        def release(source: Source) -> None:
            with suppress(KVTransferError), self._connections.use([source]) as [peer]:
                peer.call("Release", source.reader(pull, rank), pb.Ack, patient=False)

        with suppress(KVTransferError, RuntimeError):  # Not ours to dial, or we have closed.
            ticket.check_trusted(self._trust)
            for source in ticket.sources:
                self._calls.submit(release, source)

    def sweep(self) -> None:
        """End the pulls that are past their timeouts, and close unused connections."""
        now = time.monotonic()
        for state, deadline in self._deadlines.copy().items():
            if now >= deadline:
                state.decide(DeadlineExceededError("the pull reached its timeout"))
        self._connections.sweep()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for state in self._deadlines.copy():
            state.decide(PullCancelledError("the connector was closed"))
        wait([state.drained for state in self._deadlines.copy()], DRAIN_SECONDS)
        self._transports.close()  # Ends the writes that did not drain.
        self._pulls.shutdown()
        self._calls.shutdown()
        self._connections.sweep(everyone=True)


@dataclass(eq=False)
class _LeaseShare:
    """This reader's share of one source rank's lease."""

    rank: int
    peer: SourceConnection
    reader: pb.Reader
    tables: Sequence[Ints] = ()
    filled: Watermark = Watermark()
    read: Watermark = Watermark()
    moves: list[Move] = field(default_factory=list)
    landed: list[Move] = field(default_factory=list)

    @property
    def claim(self) -> Claim:
        return Claim(self.reader.lease, self.reader.pull, self.tables)

    def verify(self, sink: Sink) -> None:
        verify(self.peer.checksums, self.rank, self.landed, self.claim, sink)

    def release(self) -> None:
        with suppress(KVTransferError):
            self.peer.call("Release", self.reader, pb.Ack, patient=False)


class PullTask:
    """The steps of one pull: claim every source rank, read behind its watermark, and confirm."""

    def __init__(
        self,
        spec: PullSpec,
        state: PullState,
        peers: Sequence[SourceConnection],
        threads: Executor,
        verify: bool,
    ) -> None:
        self._spec, self._state, self._threads = spec, state, threads
        self._verifies = verify
        self._shares = [
            _LeaseShare(rank, peers[rank], source.reader(spec.readers.pull_id, spec.rank))
            for rank, source in enumerate(spec.ticket.sources)
        ]
        self._interval = min(_RENEW_SECONDS, spec.ticket.ttl / 4, peers[0].timeout / 4)
        self._renew_at = time.monotonic() + self._interval
        self._renewing = threading.Lock()

    def run(self, planner: Planner, cache: PagedCache, kernel: Kernel, began: float) -> Receipt:
        spec, state, shares = self._spec, self._state, self._shares
        hashes: dict[Move, bytes] | None = {} if self._verifies else None
        sink = Sink(cache, kernel, spec.tables, state.writing, self._check, state.fail, hashes)
        # Every rank is claimed and confirmed, even one that this reader needs nothing from.
        try:
            self._each(self._claim, shares)
        except TicketReplayedError:  # Two pulls that race may each have won some ranks.
            self._each(_LeaseShare.release, [share for share in shares if share.tables])
            raise
        moved = 0
        while behind := [share for share in shares if share.read.tokens < spec.tokens.stop]:
            moved += self._plan(planner, behind)
            if ready := [share for share in behind if share.moves]:
                self._each(lambda share: self._read(share, sink), ready)
            elif slow := [share for share in behind if share.read.tokens < spec.tokens.stop]:
                waiting, seen = time.monotonic(), slow[0].filled
                self._check()
                self._renew(slow[0], seen, wait=self._interval)
                began += time.monotonic() - waiting
        if self._verifies:
            self._each(lambda share: share.verify(sink), shares)
        state.check()
        self._each(lambda share: share.peer.call("Confirm", share.reader, pb.Ack), shares)
        transport = "+".join(sorted({share.peer.transport for share in shares}))
        seconds = time.monotonic() - began
        return Receipt(transport, len(spec.tokens), moved, seconds, planner.converts)

    def _each(self, work: Callable[[_LeaseShare], object], shares: Sequence[_LeaseShare]) -> None:
        _run_all(self._threads, work, shares, self._state.fail)

    def _claim(self, share: _LeaseShare) -> None:
        spec, remote = self._spec, share.peer.remote
        request = pb.ClaimRequest(
            reader=share.reader,
            readers=spec.readers.count,
            model=spec.ticket.model,
            prompt_digest=spec.prompt_digest,
        )
        self._state.check()
        reply = share.peer.call("Claim", request, pb.ClaimReply)
        share.tables = [ints_from_bytes(table) for table in reply.tables]
        check_tables(remote.layout, remote.blocks, share.tables, spec.length)
        share.filled = watermark_from_proto(reply.watermark)
        share.read = Watermark(spec.tokens.start)

    def _plan(self, planner: Planner, shares: Sequence[_LeaseShare]) -> int:
        """Give each share the moves for what its source has filled since, and count their bytes."""
        tokens, plans = self._spec.tokens, dict[tuple[range, range], list[Move]]()
        for share in shares:
            # Before `start` there is nothing to read, however little the source has filled.
            filled = share.filled.raised(tokens.start)
            for part in filled.since(share.read, tokens):
                if part not in plans:
                    plans[part] = planner.plan(tokens.start, tokens.stop, *part)
                share.moves += [move for move in plans[part] if move.source == share.rank]
            share.read = filled
        return sum(move.nbytes for share in shares for move in share.moves)

    def _read(self, share: _LeaseShare, sink: Sink) -> None:
        moves, share.moves = share.moves, []
        share.peer.read(moves, share.claim, sink)
        share.landed += moves

    def _renew(self, share: _LeaseShare, seen: Watermark = Watermark(), wait: float = 0) -> None:
        """Renew a lease. The source waits up to `wait` seconds for a watermark past `seen`."""
        request = pb.RenewRequest(reader=share.reader, seen=watermark_to_proto(seen), wait=wait)
        share.filled = watermark_from_proto(share.peer.call("Renew", request, pb.Watermark))

    def _check(self) -> None:
        """Raise if the pull has ended, and renew its leases if they are due."""
        self._state.check()
        if time.monotonic() >= self._renew_at and self._renewing.acquire(blocking=False):
            try:
                self._each(self._renew, self._shares)
            finally:  # Count from now, or slow renewals would leave no time between them.
                self._renew_at = time.monotonic() + self._interval
                self._renewing.release()


def _run_all(
    threads: Executor,
    work: Callable[[_Item], object],
    items: Sequence[_Item],
    on_error: Callable[[BaseException], object] = lambda error: None,
) -> None:
    """Work on all items at once. Give the first error to `on_error`, and raise it last."""
    if len(items) == 1:
        work(items[0])
        return
    futures = [threads.submit(work, item) for item in items]
    for future in as_completed(futures):
        if error := future.exception():
            on_error(error)
            wait(futures)
            raise error
