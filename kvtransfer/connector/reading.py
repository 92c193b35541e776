"""The steps of one pull: claim every source rank, read behind their watermarks, and confirm."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, as_completed, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from kvtransfer.cache import PagedCache
from kvtransfer.connector.peers import Peer
from kvtransfer.connector.pull import Outcome, Readers, Receipt
from kvtransfer.errors import KVTransferError, TicketReplayedError
from kvtransfer.kernels import Kernel
from kvtransfer.layout import Ints
from kvtransfer.plan import Move, Planner, Watermark, check_tables
from kvtransfer.rpc.codec import ints_from_bytes, watermark_from_proto, watermark_to_proto
from kvtransfer.rpc.ticket import Source, Ticket
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport import Claim, Sink
from kvtransfer.transport.checksums import verify

_RENEW_SECONDS = 0.5
"""Renewals also test that a peer lives, so they come at least this often."""

_Item = TypeVar("_Item")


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


def reader_of(source: Source, pull: bytes = b"", rank: int = 0) -> pb.Reader:
    return pb.Reader(incarnation=source.incarnation, lease=source.lease, pull=pull, rank=rank)


@dataclass(frozen=True)
class Order:
    """What one destination rank was asked to pull."""

    ticket: Ticket
    prompt_digest: bytes
    """Of the prompt that the reader believes it pulls."""
    length: int
    tokens: range
    tables: Sequence[Ints]
    readers: Readers
    rank: int


@dataclass(eq=False)
class _Share:
    """This reader's share of one source rank's lease."""

    rank: int
    peer: Peer
    reader: pb.Reader
    tables: Sequence[Ints] = ()
    filled: Watermark = Watermark()
    read: Watermark = Watermark()
    moves: list[Move] = field(default_factory=list)
    landed: list[Move] = field(default_factory=list)

    @property
    def claim(self) -> Claim:
        return Claim(self.reader.lease, self.reader.pull, self.tables)


def _release(share: _Share) -> None:
    with suppress(KVTransferError):
        share.peer.call("Release", share.reader, pb.Ack, patient=False)


def _verify(share: _Share, sink: Sink) -> None:
    hashes = (sink.converted or {}).items()
    converted = {move: digest for move, digest in hashes if move.source == share.rank}
    verify(share.peer.checksums, share.landed, converted, share.claim, sink)


class Reading:
    def __init__(
        self, order: Order, outcome: Outcome, peers: Sequence[Peer], threads: Executor, verify: bool
    ) -> None:
        self._order, self._outcome, self._threads = order, outcome, threads
        self._verifies = verify
        self._shares = [
            _Share(rank, peers[rank], reader_of(source, order.readers.pull_id, order.rank))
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

    def _each(self, work: Callable[[_Share], object], shares: Sequence[_Share]) -> None:
        each(self._threads, work, shares, self._outcome.fail)

    def _claim(self, share: _Share) -> None:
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

    def _plan(self, planner: Planner, shares: Sequence[_Share]) -> int:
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

    def _read(self, share: _Share, sink: Sink) -> None:
        moves, share.moves = share.moves, []
        share.peer.read(moves, share.claim, sink)
        share.landed += moves

    def _renew(self, share: _Share, seen: Watermark = Watermark(), wait: float = 0) -> None:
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
