"""The destination's side: run each pull on a thread, and clean up after it however it ends."""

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
from kvtransfer.rpc.trust import Trust
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport import Claim, Sink, SourceInfo
from kvtransfer.transport.chunks.checksums import verify
from kvtransfer.transport.chunks.credit import POLL_SECONDS
from kvtransfer.transport.manager import TransportManager

_PULLS = 1024
"""Pulls at once; more wait their turn. Threads are started as needed."""
_RENEW_SECONDS = 0.5
"""Renewals also test that a peer lives, so they come at least this often."""

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class PullSpec:
    """What one destination rank was asked to pull."""

    ticket: Ticket
    prompt_digest: bytes
    """Of the prompt that the reader believes it pulls."""
    length: int
    tokens: range
    tables: Sequence[Ints]
    readers: Readers
    rank: int


class PullManager:
    def __init__(
        self,
        cache: PagedCache,
        kernel: Kernel,
        transports: TransportManager,
        trust: Trust,
        peer_timeout: float,
        allow_lossy: bool,
        verify: bool,
    ) -> None:
        self._cache, self._kernel, self._transports = cache, kernel, transports
        self._trust, self._allow_lossy, self._verify = trust, allow_lossy, verify
        self.model = cache.layout.model
        """Whose KV it takes."""
        self._connections = SourceConnections(trust, peer_timeout)
        self._planner = lru_cache(maxsize=256)(self._new_planner)
        self._pulls = ThreadPoolExecutor(_PULLS, "kvtransfer-pull", kernel.attach_thread)
        # Tasks here wait for one another, so none may ever be left in a queue.
        self._calls = ThreadPoolExecutor(1 << 20, "kvtransfer-call", kernel.attach_thread)
        self._deadlines: dict[PullState, float] = {}
        self._closed = False
        self._lock = threading.Lock()

    def start(self, order: PullSpec, timeout: float, fenced: bool) -> PullState:
        """A fenced pull writes only after the work that is queued on the caller's stream."""
        outcome, began = PullState(), time.monotonic()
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
        self, order: PullSpec, outcome: PullState, fence: torch.cuda.Event | None, began: float
    ) -> None:
        try:
            outcome.decide(self._pull(order, outcome, fence, began))
        except Exception as error:
            outcome.fail(error)

    def _pull(
        self, order: PullSpec, outcome: PullState, fence: torch.cuda.Event | None, began: float
    ) -> Receipt:
        self.check_model(order.ticket)
        order.ticket.check_matches(self.model, order.prompt_digest)
        with self._connections.use(order.ticket.sources) as peers:
            if strangers := [peer for peer in peers if not peer.connected]:
                self._connect(strangers, order.ticket, outcome)
            planner = self._planner(*(peer.remote for peer in peers))
            if fence is not None:
                fence.synchronize()  # Earlier work on these blocks must not run after we write.
            reading = PullTask(order, outcome, peers, self._calls, self._verify)
            return reading.run(planner, self._cache, self._kernel, began)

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

    def _connect(self, peers: list[SourceConnection], ticket: Ticket, outcome: PullState) -> None:
        """Mapping a pool, or waiting for a transport that will not work, can outlast a lease."""
        connect = partial(SourceConnection.connect, transports=self._transports)
        connecting = self._calls.submit(each, self._calls, connect, peers, outcome.fail)
        while wait([connecting], max(ticket.ttl / 4, POLL_SECONDS)).not_done:
            self._calls.submit(self.renew, ticket)
        connecting.result()

    def _new_planner(self, *remotes: SourceInfo) -> Planner:
        """It compares only geometries. Either side may be renamed, so each claim checks models."""
        layouts = [replace(remote.layout, model=self._cache.layout.model) for remote in remotes]
        return Planner(layouts, self._cache.layout, allow_lossy=self._allow_lossy)

    def _clean_up(self, order: PullSpec, outcome: PullState) -> None:
        # A replay has given back any share that it got, and must not end the first pull's.
        if not isinstance(outcome.announced.result(), Receipt | TicketReplayedError):
            self.release(order.ticket, order.readers.pull_id, order.rank)
        self._deadlines.pop(outcome, None)

    def renew(self, ticket: Ticket) -> None:
        def renew(source: Source) -> None:
            with self._connections.use([source]) as [peer]:
                peer.call("Renew", pb.RenewRequest(reader=source.reader()), pb.Watermark)

        ticket.check_trusted(self._trust)
        each(self._calls, renew, ticket.sources)

    def release(self, ticket: Ticket, pull: bytes = b"", rank: int = 0) -> None:
        """In the background. A lease that this does not reach expires by itself."""

        def release(source: Source) -> None:
            with suppress(KVTransferError), self._connections.use([source]) as [peer]:
                peer.call("Release", source.reader(pull, rank), pb.Ack, patient=False)

        with suppress(KVTransferError, RuntimeError):  # Not ours to dial, or we have closed.
            ticket.check_trusted(self._trust)
            for source in ticket.sources:
                self._calls.submit(release, source)

    def sweep(self) -> None:
        now = time.monotonic()
        for outcome, deadline in self._deadlines.copy().items():
            if now >= deadline:
                outcome.decide(DeadlineExceededError("the pull reached its timeout"))
        self._connections.sweep()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for outcome in self._deadlines.copy():
            outcome.decide(PullCancelledError("the connector was closed"))
        wait([outcome.announced for outcome in self._deadlines.copy()], DRAIN_SECONDS)
        self._transports.close()  # Ends the writes that did not drain.
        self._pulls.shutdown()
        self._calls.shutdown()
        self._connections.sweep(everyone=True)


@dataclass(eq=False)
class _SourceProgress:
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


def _release(share: _SourceProgress) -> None:
    with suppress(KVTransferError):
        share.peer.call("Release", share.reader, pb.Ack, patient=False)


def _verify(share: _SourceProgress, sink: Sink) -> None:
    hashes = (sink.converted or {}).items()
    converted = {move: digest for move, digest in hashes if move.source == share.rank}
    verify(share.peer.checksums, share.landed, converted, share.claim, sink)


class PullTask:
    def __init__(
        self,
        order: PullSpec,
        outcome: PullState,
        peers: Sequence[SourceConnection],
        threads: Executor,
        verify: bool,
    ) -> None:
        self._order, self._outcome, self._threads = order, outcome, threads
        self._verifies = verify
        self._shares = [
            _SourceProgress(rank, peers[rank], source.reader(order.readers.pull_id, order.rank))
            for rank, source in enumerate(order.ticket.sources)
        ]
        self._interval = min(_RENEW_SECONDS, order.ticket.ttl / 4, peers[0].timeout / 4)
        self._renew_at = time.monotonic() + self._interval
        self._renewing = threading.Lock()

    def run(self, planner: Planner, cache: PagedCache, kernel: Kernel, began: float) -> Receipt:
        tokens, shares = self._order.tokens, self._shares
        sink = Sink(
            cache,
            kernel,
            self._order.tables,
            self._outcome.writing,
            self._check,
            self._outcome.fail,
            {} if self._verifies else None,
        )
        # Every rank is claimed and confirmed, even one that this reader needs nothing from.
        try:
            self._each(self._claim, shares)
        except TicketReplayedError:  # Two pulls that race may each have won some ranks.
            self._each(_release, [share for share in shares if share.tables])
            raise
        moved = 0
        while behind := [share for share in shares if share.read.tokens < tokens.stop]:
            moved += self._plan(planner, behind)
            if ready := [share for share in behind if share.moves]:
                self._each(lambda share: self._read(share, sink), ready)
            elif slow := [share for share in behind if share.read.tokens < tokens.stop]:
                waiting, seen = time.monotonic(), slow[0].filled
                self._check()
                self._renew(slow[0], seen, wait=self._interval)
                began += time.monotonic() - waiting
        if self._verifies:
            self._each(lambda share: _verify(share, sink), shares)
        self._outcome.check()
        self._each(lambda share: share.peer.call("Confirm", share.reader, pb.Ack), shares)
        transport = "+".join(sorted({share.peer.transport for share in shares}))
        return Receipt(transport, len(tokens), moved, time.monotonic() - began, planner.converts)

    def _each(
        self, work: Callable[[_SourceProgress], object], shares: Sequence[_SourceProgress]
    ) -> None:
        each(self._threads, work, shares, self._outcome.fail)

    def _claim(self, share: _SourceProgress) -> None:
        order, remote = self._order, share.peer.remote
        request = pb.ClaimRequest(
            reader=share.reader,
            readers=order.readers.count,
            model=order.ticket.model,
            prompt_digest=order.prompt_digest,
        )
        self._outcome.check()
        reply = share.peer.call("Claim", request, pb.ClaimReply)
        share.tables = [ints_from_bytes(table) for table in reply.tables]
        check_tables(remote.layout, remote.blocks, share.tables, order.length)
        share.filled, share.read = (
            watermark_from_proto(reply.watermark),
            Watermark(order.tokens.start),
        )

    def _plan(self, planner: Planner, shares: Sequence[_SourceProgress]) -> int:
        """Give each share the moves for what its source has filled since, and count their bytes."""
        tokens, plans = self._order.tokens, dict[tuple[range, range], list[Move]]()
        for share in shares:
            # Before `start` there is nothing to read, however little the source has filled.
            filled = share.filled.raised(tokens.start)
            for part in filled.since(share.read, tokens):
                if part not in plans:
                    plans[part] = planner.plan(tokens.start, tokens.stop, *part)
                share.moves += [move for move in plans[part] if move.source == share.rank]
            share.read = filled
        return sum(move.nbytes for share in shares for move in share.moves)

    def _read(self, share: _SourceProgress, sink: Sink) -> None:
        moves, share.moves = share.moves, []
        share.peer.read(moves, share.claim, sink)
        share.landed += moves

    def _renew(
        self, share: _SourceProgress, seen: Watermark = Watermark(), wait: float = 0
    ) -> None:
        """The source waits up to `wait` seconds for its watermark to move on from `seen`."""
        request = pb.RenewRequest(reader=share.reader, seen=watermark_to_proto(seen), wait=wait)
        share.filled = watermark_from_proto(share.peer.call("Renew", request, pb.Watermark))

    def _check(self) -> None:
        self._outcome.check()
        if time.monotonic() >= self._renew_at and self._renewing.acquire(blocking=False):
            try:
                self._each(self._renew, self._shares)
            finally:  # From its end, or slow renewals would leave no time between them.
                self._renew_at = time.monotonic() + self._interval
                self._renewing.release()


def each(
    threads: Executor,
    work: Callable[[_Item], object],
    items: Sequence[_Item],
    on_error: Callable[[BaseException], object] = lambda error: None,
) -> None:
    """Do all at once. The first error goes to `on_error` now, and is raised when all have ended."""
    if len(items) == 1:
        work(items[0])
        return
    futures = [threads.submit(work, item) for item in items]
    for future in as_completed(futures):
        if error := future.exception():
            on_error(error)
            wait(futures)
            raise error
