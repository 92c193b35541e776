"""The steps of one pull: claim every source rank, read behind its watermark, and confirm."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from kvtransfer.connector.reader.connections import SourceConnection
from kvtransfer.connector.reader.leases import Share
from kvtransfer.connector.reader.parts import Parts
from kvtransfer.connector.reader.pull import PullState, Readers, Receipt
from kvtransfer.errors import (
    CorruptDataError,
    InvalidTicketError,
    KVTransferError,
    LeaseLostError,
    PeerUnavailableError,
    TicketReplayedError,
)
from kvtransfer.layout import Ints
from kvtransfer.native import leases, status
from kvtransfer.plan import Move, Planner, Watermark, check_tables
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport import Sink, TransportContext
from kvtransfer.transport.chunks.checksums import Verifier
from kvtransfer.transport.progress import Work

_RENEW_SECONDS = 0.5
"""The longest time between renewals, which also test that a peer lives."""
_UNKNOWN = str(status.error_of(status.UNKNOWN, ""))
"""How a source refuses a lease that it has not opened. Over gRPC only the text tells it apart."""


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
    piece: range | None = None
    """The tokens to read, if the ticket is for one piece of a stream."""
    parts: Parts | None = None
    """Gives the blocks part by part, in place of `tables`."""


@dataclass(eq=False)
class _Rank:
    """One source rank's part in a pull."""

    number: int
    peer: SourceConnection
    share: Share
    moved: int = 0
    waited: float = 0
    """The seconds spent waiting for its lease to open, and for its watermark."""
    renewing: bool = False


class PullTask:
    """One pull from connected sources. Its coroutines run on the progress loop."""

    def __init__(
        self,
        context: TransportContext,
        spec: PullSpec,
        state: PullState,
        peers: Sequence[SourceConnection],
        planner: Planner,
        verifies: bool,
    ) -> None:
        self._context, self._spec, self._state = context, spec, state
        self._planner, self._verifies = planner, verifies
        reader = spec.readers.pull_id, spec.rank, spec.readers.count
        binding = spec.ticket.model, spec.prompt_digest
        self._ranks = [
            _Rank(number, peer, Share(source, peer.remote.layout, spec.length, reader, binding))
            for number, (peer, source) in enumerate(zip(peers, spec.ticket.sources, strict=True))
        ]
        self._plans: dict[tuple[range, range], list[Move]] = {}
        self._interval = min(_RENEW_SECONDS, spec.ticket.ttl / 4, context.peer_timeout / 4)
        self._renewal = context.loop.later(self._interval, self._renew)

    async def run(self, began: float) -> Receipt:
        """Every rank is claimed and confirmed, even one that this reader needs nothing from."""
        ranks, spec = self._ranks, self._spec
        try:
            await self._each([self._claim(rank) for rank in ranks])
            if spec.parts:
                await self._read_parts(spec.parts)
            else:
                await self._read_ranks(spec.piece or spec.tokens, spec.tables)
        except TicketReplayedError:  # Two pulls that race may each have won some ranks.
            await self._each([_release(rank) for rank in ranks if rank.share.claim.tables])
            raise
        finally:
            self._renewal.callback = None
        self._state.check()
        await self._each([rank.peer.leases.call(leases.CONFIRM, rank.share) for rank in ranks])
        return Receipt(
            "+".join(sorted({rank.peer.transport for rank in ranks})),
            len(self._spec.tokens),
            sum(rank.moved for rank in ranks),
            time.monotonic() - began - max(rank.waited for rank in ranks),
            self._planner.converts,
        )

    def _each(self, works: Sequence[Work[None]]) -> Work[None]:
        return self._context.loop.gather(works, self._state.fail)

    async def _claim(self, rank: _Rank) -> None:
        """Claim a rank's lease. One that is yet to be opened is tried until the peer timeout."""
        patience = self._context.peer_timeout if rank.share.source.opening else 0
        while True:
            self._state.check()
            try:
                await rank.peer.leases.claim(rank.share)
                break
            except LeaseLostError as error:
                if str(error) != _UNKNOWN or rank.waited >= patience:
                    raise
                waiting = time.monotonic()
                await self._context.loop.sleep(max(rank.waited / 10, 0.001))
                rank.waited += time.monotonic() - waiting
        self._check_tables(rank)

    def _check_tables(self, rank: _Rank) -> None:
        remote = rank.peer.remote
        check_tables(remote.layout, remote.pools, rank.share.claim.tables, self._spec.length)

    async def _read_parts(self, parts: Parts) -> None:
        """Read each part that the caller gives blocks for.

        A lease that can be renewed after a part has landed has held throughout, so that confirms
        the part.
        """
        while part := await parts.take(self._context.loop):
            await self._read_ranks(part.tokens, part.tables)
            renewals = [rank.peer.leases.call(leases.RENEW, rank.share) for rank in self._ranks]
            await self._each(renewals)
            self._plans.clear()
            part.landed.set_result(None)

    def _read_ranks(self, tokens: range, tables: Sequence[Ints]) -> Work[None]:
        streams = any(rank.share.source.streams for rank in self._ranks)
        read = self._read_stream if streams else self._read_rank
        return self._each([read(rank, tokens, tables) for rank in self._ranks])

    async def _read_stream(self, rank: _Rank, tokens: range, tables: Sequence[Ints]) -> None:
        """Read one piece after another. Each has a lease of its own, for this reader alone."""
        spec, source, start = self._spec, rank.share.source, tokens.start
        reader, alone = (
            source.reader(spec.readers.pull_id, spec.rank),
            replace(spec.readers, count=1),
        )
        if len(self._ranks) > 1:
            raise InvalidTicketError("a store's ticket cannot be merged with another")
        while start < tokens.stop:
            self._state.check()
            reply = await rank.peer.ask("NextPiece", pb.PieceRequest(reader=reader, start=start))
            if not reply.lease:
                continue
            if not (piece := range(start, min(reply.stop, tokens.stop))):
                raise CorruptDataError("the source offered a piece without tokens")
            ticket = replace(
                spec.ticket, sources=(replace(source, lease=reply.lease, streams=False),)
            )
            ours = PullSpec(
                ticket, spec.prompt_digest, spec.length, spec.tokens, tables, alone, 0, piece
            )
            given = self._state, [rank.peer], self._planner, self._verifies
            rank.moved += (await PullTask(self._context, ours, *given).run(0)).bytes
            start = piece.stop

    async def _read_rank(self, rank: _Rank, tokens: range, tables: Sequence[Ints]) -> None:
        port, sink = rank.peer.remote.port, Sink(self._context, tables, self._state)
        sink.narrows = port.native and rank.peer.link.table is None
        if not self._verifies:
            await self._follow(rank, tokens, sink, None)
            return
        verifier = Verifier(port, rank.share.claim, sink)
        try:
            await self._follow(rank, tokens, sink, verifier)
            await verifier.verify()
        except Exception as error:
            self._state.fail(error)
            await verifier.settle()
            raise

    async def _follow(
        self, rank: _Rank, tokens: range, sink: Sink, verifier: Verifier | None
    ) -> None:
        """Read whatever one rank has filled of some tokens, until that is all."""
        share, read = rank.share, Watermark(tokens.start)
        while True:
            # Before `start` there is nothing to read, however little the source has filled.
            filled = share.filled.raised(tokens.start)
            if moves := self._plan(rank.number, filled.since(read, tokens)):
                if verifier:
                    verifier.expect(moves)
                await self._read(rank, moves, sink)
            if (read := filled).tokens >= tokens.stop:
                return
            self._state.check()
            waiting, seen = time.monotonic(), share.filled
            await rank.peer.leases.watch(share, self._state, self._interval)
            rank.waited += time.monotonic() - waiting
            if share.source.grows and share.filled != seen:
                await rank.peer.leases.reread(share)
                self._check_tables(rank)

    def _plan(self, number: int, filled: Iterable[tuple[range, range]]) -> list[Move]:
        """Return one rank's moves for some tokens and layers. Ranks in step share the plan."""
        tokens, moves = self._spec.tokens, []
        for part in filled:
            if part not in self._plans:
                self._plans[part] = self._planner.plan(tokens.start, tokens.stop, *part)
            moves += [move for move in self._plans[part] if move.source == number]
        return moves

    async def _read(self, rank: _Rank, moves: list[Move], sink: Sink) -> None:
        try:
            await rank.peer.link.read(moves, rank.share.claim, sink)
        except PeerUnavailableError:
            rank.peer.channel.lost = True
            raise
        rank.moved += sum(move.nbytes for move in moves)

    def _renew(self) -> None:
        loop = self._context.loop
        self._renewal = loop.later(self._interval, self._renew)
        for rank in self._ranks:
            if rank.share.claim.tables and not rank.renewing and self._state.outcome is None:
                rank.renewing = True
                rank.peer.users += 1  # The call may outlast the pull.
                loop.spawn(self._renew_share(rank))

    async def _renew_share(self, rank: _Rank) -> None:
        try:
            await rank.peer.leases.call(leases.RENEW, rank.share)
        except KVTransferError as error:
            if self._renewal.callback:  # Otherwise our own confirmation may have ended it.
                self._state.fail(error)
        finally:
            rank.renewing = False
            rank.peer.users -= 1


async def _release(rank: _Rank) -> None:
    with suppress(KVTransferError):
        await rank.peer.leases.call(leases.RELEASE, rank.share)
