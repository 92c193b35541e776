"""The source's side of the control plane: offers, and the gRPC service that leases them."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import torch

from kvtransfer.connector.source.leases import Lease, LeaseTable
from kvtransfer.errors import ConfigError, InvalidRequestError, LeaseLostError
from kvtransfer.keys import PromptLike, digest_of
from kvtransfer.layout import Ints
from kvtransfer.native.leases import MAX_READERS
from kvtransfer.plan import Blocks, Watermark, block_tables
from kvtransfer.plan.selection import ABSENT, absent_tables
from kvtransfer.rpc.codec import (
    ints_to_bytes,
    layout_to_proto,
    watermark_from_proto,
    watermark_to_proto,
)
from kvtransfer.rpc.ticket import MAX_TOKENS, Source, Ticket
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport.manager import TransportManager
from kvtransfer.transport.table import OwnTable

NOT_A_SOURCE = "only an open connector with a `listen` address can offer"
_LONGEST_WAIT = 2.0


class Offer:
    """A handle on offered blocks. Until it is done, neither free them nor change a filled token."""

    def __init__(
        self, ticket: Ticket, lease: Lease, ended: Future[str], service: "LeaseService"
    ) -> None:
        self.ticket, self._lease, self._ended, self._service = ticket, lease, ended, service

    def advance(self, tokens: int, *, layers: int | None = None) -> None:
        """Say that the first `tokens` tokens are written, or queued on the current CUDA stream.

        With `layers`, so far only in the model's layers below that number. It does not block.
        """
        if layers is not None and not 0 <= layers < 1 << 31:
            raise InvalidRequestError(f"layers is {layers}; it must be 0 or more")
        _check_filled(tokens, self.ticket.tokens)
        self._service.advance(self._lease.id, tokens, layers)

    def revoke(self) -> None:
        """Take the blocks back. From this call's return, no pull of them can be confirmed."""
        self._service.revoke(self._lease.id)

    def done(self) -> bool:
        return self._service.ending(self._lease) is not None

    def wait(self, timeout: float | None = None) -> str:
        """Wait until the blocks are free. Returns "released", "expired" or "revoked".

        After `timeout` it raises the built-in TimeoutError, and the offer stays as it is.
        """
        ending = self._service.ending(self._lease)
        return ending.value if ending else self._ended.result(timeout)

    def add_done_callback(self, callback: Callable[["Offer"], object]) -> None:
        """Call back once the offer is done. It may be on any thread, so never block there."""
        held = [self]  # A future keeps its callbacks, and that cycle would keep the pool.
        self._ended.add_done_callback(lambda _: callback(held.pop()))

    def __await__(self) -> Generator[Any, None, str]:
        return asyncio.shield(asyncio.wrap_future(self._ended)).__await__()


class Stream(Protocol):
    """Offers a prompt in pieces, since all of its blocks may never be there at once."""

    def next_piece(self, rank: int, start: int) -> tuple[Offer, int] | None:
        """Offer tokens from `start` on to one reader, and return where they stop.

        Return None within about a second if there are none yet.
        """


def _check_filled(filled: int, offered: int) -> None:
    if not 0 <= filled <= offered:
        raise InvalidRequestError(f"cannot fill {filled} of {offered} offered tokens")


def _check_length(tokens: int) -> None:
    if not 0 < tokens <= MAX_TOKENS:
        raise InvalidRequestError(f"an offer has {tokens:,} tokens; it needs 1 to {MAX_TOKENS:,}")


def _claim_reply(lease: Lease) -> pb.ClaimReply:
    tables = [ints_to_bytes(blocks) for blocks in lease.tables]
    return pb.ClaimReply(tables=tables, watermark=watermark_to_proto(lease.filled))


class LeaseService:
    """Puts the lease table behind a clock and a lock, and serves connector.proto from it."""

    def __init__(self, transports: TransportManager, shared: OwnTable, ttl: float) -> None:
        cache, kernel = transports.context.cache, transports.context.kernel
        self._cache, self._kernel, self._trust = cache, kernel, transports.context.trust
        self._transports, self._ttl, self._closed = transports, ttl, False
        self._depth = 1 + max(plane.layer for plane in cache.layout.planes)
        self.description = pb.Description(
            incarnation=secrets.token_bytes(16),
            layout=layout_to_proto(cache.layout),
            blocks=cache.blocks,
            pools=cache.pools if min(cache.pools) < cache.blocks else (),
        )
        self.source: Source | None = None
        """Its part of every ticket, less lease and signature, once it listens."""
        self._shared, self._table = shared, LeaseTable(shared, cache.layout.model, ttl)
        self.ending = self._table.ending
        self.on_change: Callable[[], None] = lambda: None
        """Tells the readers that wait at the data port to look at their leases."""
        self._changed = threading.Condition()
        self._endings: dict[Lease, Future[str]] = {}
        self._streams: dict[bytes, Stream] = {}
        self._publisher = ThreadPoolExecutor(1, "kvtransfer-publish", kernel.attach_thread)
        self._queued: Future[None] | None = None

    def advertise(self, address: Address) -> None:
        self.source = Source(address, self.description.incarnation, b"", self._ttl)

    def __len__(self) -> int:
        return len(self._table)

    @contextmanager
    def _leases(self) -> Iterator[LeaseTable]:
        """Lock the table. Offers whose leases end meanwhile are completed outside the lock."""
        ended = []
        try:
            with self._changed:
                try:
                    yield self._table
                finally:
                    ended = self._table.take_ended()
                    if ended:
                        self._notify()
        finally:
            for lease in ended:
                self._streams.pop(lease.id, None)
                self._endings.pop(lease).set_result(lease.state.value)

    def _notify(self) -> None:
        self._changed.notify_all()
        self.on_change()

    def rename(self, model: str) -> None:
        """Use this fingerprint for later offers. Earlier ones keep theirs, since their KV does."""
        description = pb.Description()
        description.CopyFrom(self.description)
        description.layout.model = model
        with self._leases() as table:
            table.model, self.description = model, description

    def offer(
        self,
        lease_id: bytes,
        prompt: PromptLike,
        blocks: Blocks | None,
        filled: int,
        timeout: float,
    ) -> Offer:
        """Open a lease. Without `blocks` its tables are empty, and `extend` fills them in."""
        layout, tokens = self._cache.layout, len(prompt)
        _check_filled(filled, tokens)
        _check_length(tokens)
        if blocks is None:
            return self.open(
                lease_id, prompt, absent_tables(layout, tokens), 0, timeout, grows=True
            )
        # A reader may compute the last token itself, so keep all that this token attends to.
        pools, sharing = self._cache.pools, self._cache.sharing
        tables = block_tables(layout, pools, blocks, range(tokens), tokens - 1, sharing)
        return self.open(lease_id, prompt, tables, filled, timeout)

    def open(
        self,
        lease_id: bytes,
        prompt: PromptLike,
        tables: Sequence[Ints],
        filled: int,
        timeout: float,
        grows: bool = False,
        stream: Stream | None = None,
    ) -> Offer:
        """Open a lease on tables that the caller has checked."""
        assert self.source
        _check_length(tokens := len(prompt))
        digest = digest_of(prompt)
        lease = Lease(lease_id, digest, tokens, tables, deadline=time.monotonic() + timeout)
        with self._leases() as table:
            if self._closed:
                raise ConfigError(NOT_A_SOURCE)
            table.open(lease)
            ended = self._endings[lease] = Future[str]()
            if stream:
                self._streams[lease_id] = stream
        if filled:
            self.advance(lease_id, filled, None)
        source = replace(self.source, lease=lease_id, grows=grows, streams=bool(stream))
        ticket = Ticket(lease.model, digest, tokens, (source,))
        return Offer(ticket.signed(self._trust), lease, ended, self)

    def extend(self, offer: Offer, group: int, start: int, blocks: Ints) -> None:
        length = self._cache.layout.groups[group].blocks(offer.ticket.tokens)
        pool = self._cache.pools[group]
        in_pool = ((blocks >= ABSENT) & (blocks < pool)).all()
        if not (in_pool and 0 <= start <= length - len(blocks)):
            raise InvalidRequestError(
                f"{len(blocks)} blocks from entry {start} on do not fit a table of {length}, or a "
                f"pool of {pool}"
            )
        with self._leases() as table:
            table.extend(offer.ticket.sources[0].lease, group, start, blocks, time.monotonic())

    def advance(self, lease_id: bytes, tokens: int, layers: int | None) -> None:
        """Raise the watermark, once the device has done the writes that are queued now."""
        if layers is not None and layers >= self._depth:
            layers = None

        def publish(fence: torch.cuda.Event | None = None) -> None:
            if fence is not None:
                fence.synchronize()
            with self._leases() as table:
                table.advance(lease_id, tokens, layers, time.monotonic())
                self._notify()

        # A later watermark covers the earlier ones' tokens, so it must wait for their writes too.
        if (fence := self._kernel.fence()) is None and (not self._queued or self._queued.done()):
            publish()
        else:
            self._queued = self._publisher.submit(publish, fence)

    def revoke(self, lease_id: bytes) -> None:
        with self._leases() as table:
            table.revoke(lease_id, time.monotonic())

    def expire(self) -> None:
        with self._leases() as table:
            table.expire(time.monotonic())

    def reap(self) -> None:
        """Complete the offers whose readers have ended their leases."""
        with self._leases() as table:
            table.look_at(self._shared.ended.drain(), time.monotonic())

    def authorize(self, lease_id: bytes, pull: bytes) -> tuple[Sequence[Ints], Watermark]:
        """Return the block tables and the watermark that a request for a chunk may use."""
        with self._leases() as table:
            lease = table.reading(lease_id, pull, time.monotonic())
            return lease.tables, lease.filled

    def close(self) -> None:
        with self._leases() as table:
            self._closed = True
            for lease in list(self._endings):
                table.revoke(lease.id, time.monotonic())
            self._notify()
            self.on_change = lambda: None

    def _lease_id(self, reader: pb.Reader) -> bytes:
        if reader.incarnation != self.description.incarnation:
            raise LeaseLostError("the source has restarted since it issued the ticket")
        return reader.lease

    # The Connector service of connector.proto.

    def Describe(self, request: pb.DescribeRequest, context: object) -> pb.Description:
        return self.description

    def Connect(self, request: pb.ConnectRequest, context: object) -> pb.ConnectReply:
        return pb.ConnectReply(endpoint=self._transports.endpoint(request.transport, request.named))

    def Claim(self, request: pb.ClaimRequest, context: object) -> pb.ClaimReply:
        reader, binding = request.reader, (request.model, request.prompt_digest)
        with self._leases() as table:
            claim = self._lease_id(reader), reader.pull, reader.rank, request.readers, binding
            return _claim_reply(table.claim(*claim, time.monotonic()))

    def Reread(self, request: pb.Reader, context: object) -> pb.ClaimReply:
        with self._leases() as table:
            lease = table.reading(self._lease_id(request), request.pull, time.monotonic())
            return _claim_reply(lease)

    def NextPiece(self, request: pb.PieceRequest, context: object) -> pb.Piece:
        reader = request.reader
        with self._leases() as table:
            lease = table.reading(self._lease_id(reader), reader.pull, time.monotonic())
            stream = self._streams.get(lease.id)
        if not (stream and request.start < lease.tokens and reader.rank < MAX_READERS):
            raise InvalidRequestError(f"the lease has no piece at token {request.start}")
        if piece := stream.next_piece(reader.rank, request.start):
            return pb.Piece(lease=piece[0].ticket.sources[0].lease, stop=piece[1])
        return pb.Piece()

    def Renew(self, request: pb.RenewRequest, context: object) -> pb.Watermark:
        lease_id, pull = self._lease_id(request.reader), request.reader.pull
        until = time.monotonic() + min(_LONGEST_WAIT, request.wait)
        with self._leases() as table:
            while True:
                now = time.monotonic()
                lease = table.renew(lease_id, pull, now)
                if lease.filled != watermark_from_proto(request.seen) or now >= until:
                    return watermark_to_proto(lease.filled)
                self._changed.wait(until - now)

    def Confirm(self, request: pb.Reader, context: object) -> pb.Ack:
        with self._leases() as table:
            table.confirm(self._lease_id(request), request.pull, request.rank, time.monotonic())
        return pb.Ack()

    def Release(self, request: pb.Reader, context: object) -> pb.Ack:
        with self._leases() as table:
            table.release(request.lease, request.pull, request.rank, time.monotonic())
        return pb.Ack()
