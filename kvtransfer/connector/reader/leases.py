"""The three ways in which a reader reaches a lease. Only the last needs its owner's Python.

| The source is | The lease is |
|---|---|
| on this host | read in its mapped table |
| on another | read by the native threads of its data port |
| of the first release, or its data port is closed | asked for over gRPC |
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from google.protobuf.message import Message

from kvtransfer.errors import CorruptDataError, PeerUnavailableError
from kvtransfer.layout import KVLayout
from kvtransfer.native import jobs, leases, status
from kvtransfer.plan import Watermark
from kvtransfer.rpc.codec import ints_from_bytes, watermark_from_proto, watermark_to_proto
from kvtransfer.rpc.ticket import Source
from kvtransfer.rpc.v1 import connector_pb2 as pb
from kvtransfer.transport import Claim
from kvtransfer.transport.chunks.connection import DataConnection
from kvtransfer.transport.sink import Outcome
from kvtransfer.transport.table import SharedTable, mark_from_word, mark_to_word, pack_reader
from kvtransfer.transport.workers import Job, Workers

SWEEP_SECONDS = 0.2
"""How often an owner looks at its leases."""


class Share:
    """One reader's share of one source rank's lease."""

    def __init__(
        self,
        source: Source,
        layout: KVLayout,
        tokens: int,
        reader: tuple[bytes, int, int],
        binding: tuple[str, bytes],
    ) -> None:
        """`reader` is the pull's id, this reader's rank, and the count of readers."""
        self.source, self.binding, (pull, self.rank, self.readers) = source, binding, reader
        lengths = (group.blocks(tokens) for group in layout.groups)
        self.bounds = [*accumulate(lengths, initial=len(layout.groups))]
        """Where each block table begins among the lease's entries, and where the last ends."""
        packed = pack_reader(source.lease, *reader, binding, self.bounds[-1])
        self.claim = Claim(source.lease, pull, packed)
        self.filled = Watermark()
        self.heard = -1, 0.0
        """An owner's count of sweeps, and when this reader first saw it."""


class Leases(ABC):
    """One source rank's leases, as its readers reach them. A refusal raises its typed error."""

    @abstractmethod
    async def claim(self, share: Share) -> None:
        """Claim a share, and learn its block tables and its watermark."""

    @abstractmethod
    async def reread(self, share: Share) -> None:
        """Learn the watermark again, and tables that cover it."""

    @abstractmethod
    async def watch(self, share: Share, pull: Outcome, seconds: float) -> None:
        """Wait for a new watermark. It may give up after `seconds`, or when the pull has ended."""

    @abstractmethod
    async def call(self, operation: int, share: Share) -> None:
        """RENEW, CONFIRM or RELEASE a share."""


@dataclass
class RpcLeases(Leases):
    """Leases over gRPC."""

    ask: Callable[[str, Message], Awaitable[Any]]

    async def claim(self, share: Share) -> None:
        (model, digest), readers = share.binding, share.readers
        request = pb.ClaimRequest(
            reader=_reader(share), readers=readers, model=model, prompt_digest=digest
        )
        _take_reply(share, await self.ask("Claim", request))

    async def reread(self, share: Share) -> None:
        _take_reply(share, await self.ask("Reread", _reader(share)))

    async def watch(self, share: Share, pull: Outcome, seconds: float) -> None:
        seen = watermark_to_proto(share.filled)
        request = pb.RenewRequest(reader=_reader(share), seen=seen, wait=seconds)
        share.filled = watermark_from_proto(await self.ask("Renew", request))

    async def call(self, operation: int, share: Share) -> None:
        if operation == leases.RENEW:
            await self.ask("Renew", pb.RenewRequest(reader=_reader(share)))
        else:
            await self.ask("Confirm" if operation == leases.CONFIRM else "Release", _reader(share))


def _reader(share: Share) -> pb.Reader:
    return share.source.reader(share.claim.pull, share.rank)


def _take_reply(share: Share, reply: pb.ClaimReply) -> None:
    share.claim.tables = [ints_from_bytes(table) for table in reply.tables]
    share.filled = watermark_from_proto(reply.watermark)


def _take_entries(share: Share, result: int, entries: bytes | bytearray) -> None:
    status.check(result, share.source.address)
    if len(entries) != 8 * share.bounds[-1]:
        raise CorruptDataError("the source sent block tables of another length than the prompt's")
    flat = np.frombuffer(entries, np.int64)
    share.claim.tables = [flat[start:stop] for start, stop in pairwise(share.bounds)]
    share.filled = mark_from_word(result)


@dataclass
class _NativeLeases(Leases):
    """Leases whose slots native code reads."""

    rpc: RpcLeases

    @abstractmethod
    async def _operate(self, operation: int, share: Share) -> tuple[int, bytes | bytearray]:
        """Return a watermark or a status, and for CLAIM or REREAD the lease's entries."""

    async def claim(self, share: Share) -> None:
        result, entries = await self._operate(leases.CLAIM, share)
        # A slot has only a hash, so its owner must say what differs.
        if result in (status.MISMATCH, status.INVALID):
            await self.rpc.claim(share)
        _take_entries(share, result, entries)

    async def reread(self, share: Share) -> None:
        _take_entries(share, *await self._operate(leases.REREAD, share))

    async def call(self, operation: int, share: Share) -> None:
        status.check((await self._operate(operation, share))[0], share.source.address)


@dataclass
class PortLeases(_NativeLeases):
    """Leases through the source's data port."""

    port: DataConnection

    async def _operate(self, operation: int, share: Share) -> tuple[int, bytes]:
        return await self.port.call(operation, share.claim.reader)

    async def watch(self, share: Share, pull: Outcome, seconds: float) -> None:
        seen = mark_to_word(share.filled)
        result, _ = await self.port.call(leases.CHECK, share.claim.reader, seen, wait=seconds)
        share.filled = mark_from_word(status.check(result, share.source.address))


@dataclass
class MappedLeases(_NativeLeases):
    """Leases in the table of a source on this host."""

    table: SharedTable
    alive: Callable[[], bool]
    workers: Workers
    timeout: float

    async def _operate(self, operation: int, share: Share) -> tuple[int, bytearray]:
        # A dead owner's word never changes, and its GPU memory may already be another's. It is
        # asked about first, since an owner may exit as soon as its lease is confirmed.
        if operation in (leases.RENEW, leases.CONFIRM) and not self.alive():
            status.check(self.table.call(leases.CHECK, share.claim.reader), share.source.address)
            raise PeerUnavailableError(f"{share.source.address} has ended")
        if operation == leases.RENEW:
            self._check_running(share)
        wants_tables = operation in (leases.CLAIM, leases.REREAD)
        entries = bytearray(8 * share.bounds[-1] if wants_tables else 0)
        return self.table.call(operation, share.claim.reader, entries), entries

    def _check_running(self, share: Share) -> None:
        sweeps, now = self.table[leases.SWEEPS], time.monotonic()
        if sweeps != share.heard[0]:
            share.heard = sweeps, now
        elif now - share.heard[1] > max(self.timeout, 3 * SWEEP_SECONDS):
            raise PeerUnavailableError(f"{share.source.address} did not answer in time")

    async def watch(self, share: Share, pull: Outcome, seconds: float) -> None:
        fields = {
            "kind": jobs.WATCH,
            "table": self.table.address,
            "seen": mark_to_word(share.filled),
        }
        if self.workers.watches.free:
            async with self.workers.watches:
                await self.workers.submit(
                    Job(pull.ended, [(0, 0)], b"", share.claim.reader, **fields)
                )
        else:
            await self.workers.loop.sleep(seconds / 4)
        result = self.table.call(leases.CHECK, share.claim.reader)
        share.filled = mark_from_word(status.check(result, share.source.address))
