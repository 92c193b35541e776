"""The owner's side of the lease table. It is pure: every call is told the time, and none blocks.

    FILLING -> LEASED -> RELEASED | EXPIRED | REVOKED

While a lease is in one of the first two states, no byte below its watermark changes. The other
three are final. Readers claim, renew and release in shared memory, as native/leases.py says, and
the owner finds out when it next looks. Only the owner fills, expires and revokes.
"""

import math
from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate
from operator import attrgetter
from typing import Any

import numpy as np

from kvtransfer.errors import InvalidRequestError, OverloadedError
from kvtransfer.layout import Ints
from kvtransfer.native import leases, pipes, status
from kvtransfer.plan import Watermark
from kvtransfer.rpc.ticket import check_binding
from kvtransfer.transport.table import SharedTable, mark_to_word, pack_reader

_REMEMBERED = 4096
"""How many confirmations are kept, so that a repeated one gets the same answer."""


class LeaseState(StrEnum):
    FILLING = "filling"
    LEASED = "leased"
    RELEASED = "released"
    EXPIRED = "expired"
    REVOKED = "revoked"


_ENDINGS = {
    status.USED: LeaseState.RELEASED,
    status.GIVEN_BACK: LeaseState.RELEASED,
    status.EXPIRED: LeaseState.EXPIRED,
    status.REVOKED: LeaseState.REVOKED,
}


@dataclass(eq=False)
class Lease:
    """A source's promise to keep one prompt's blocks unchanged."""

    id: bytes
    prompt_digest: bytes
    tokens: int
    tables: Sequence[Ints]
    deadline: float
    """The time past which no renewal reaches."""
    model: str = ""
    """The table's fingerprint when the lease was opened."""
    expires: float = math.inf
    state: LeaseState = LeaseState.FILLING
    filled: Watermark = Watermark()
    slot: int = 0
    """Its slot's offset in the shared table, until it has ended."""
    word: int = 0
    room: tuple[range, range] = range(0), range(0)
    """Where its shares and its block tables lie in the shared table."""
    renewals: int = 0
    """The slot's count of them, when the owner last looked."""


class _Arena:
    """Hands out the lowest free range that fits, so that few pages are ever touched."""

    def __init__(self, whole: range) -> None:
        self._free = [whole]

    def take(self, size: int) -> range:
        """Return a range, which is empty if none fits."""
        for index, free in enumerate(self._free):
            if len(free) >= size:
                self._free[index : index + 1] = filter(None, [free[size:]])
                return free[:size]
        return range(0)

    def give(self, freed: range) -> None:
        if freed:
            first = last = bisect(self._free, freed.start, key=attrgetter("start"))
            start, stop = freed.start, freed.stop
            if first and self._free[first - 1].stop == start:
                first, start = first - 1, self._free[first - 1].start
            if last < len(self._free) and self._free[last].start == stop:
                last, stop = last + 1, self._free[last].stop
            self._free[first:last] = [range(start, stop)]


class LeaseTable:
    """All of one source's leases. The caller holds the lock and gives the time."""

    def __init__(self, shared: SharedTable, model: str, ttl: float) -> None:
        self.model, self._shared, self._ttl = model, shared, ttl
        self._live: dict[bytes, Lease] = {}
        self._by_slot: dict[int, Lease] = {}
        self._ended: list[Lease] = []
        self._confirmed = OrderedDict[tuple[bytes, bytes, int], None]()
        # Shares have an arena of their own, so that a late reader finds only shares there.
        self._shares = _Arena(range(leases.SHARES_AT, leases.TABLES_AT))
        self._tables, self._generation = _Arena(range(leases.TABLES_AT, leases.BYTES)), 0

    def __len__(self) -> int:
        return sum(self.ending(lease) is None for lease in list(self._live.values()))

    def ending(self, lease: Lease) -> LeaseState | None:
        """Return how a lease has ended, if it has. This call alone needs no lock."""
        word = self._shared[lease.slot + leases.WORD]
        return lease.state if lease.state in _ENDINGS.values() else _ENDINGS.get(lease.word - word)

    def open(self, lease: Lease) -> None:
        if lease.id in self._live:
            raise InvalidRequestError("that lease is in use; draw a new one for each offer")
        # The block tables follow a list of where each begins.
        *starts, length = accumulate(map(len, lease.tables), initial=len(lease.tables))
        lease.model, table = self.model, self._shared.address
        shares, tables = self._shares.take(leases.SHARES_BYTES), self._tables.take(8 * length)
        lease.room = shares, tables
        slot, self._generation = 0, self._generation + 1
        if shares and tables:
            entries = np.concatenate([starts, *lease.tables])
            self._shared.words[tables.start // 8 : tables.stop // 8] = entries
            binding = lease.model, lease.prompt_digest
            name = bytearray(pack_reader(lease.id, binding=binding, length=length))
            where = self._generation, shares.start, tables.start
            slot = leases.open_slot(table, pipes.address_of(name), *where)
        if not slot:
            self._free(lease)
            raise OverloadedError(
                f"the lease table is full, with {len(self._live):,} offers that have not ended; "
                f"it holds {leases.MAX_LEASES:,}, and 256 MiB of their block tables"
            )
        lease.slot = slot - table
        lease.word = self._generation * (leases.STATE + 1) + leases.HELD
        lease.renewals = self._shared[lease.slot + leases.RENEWALS]
        self._live[lease.id] = self._by_slot[lease.slot] = lease

    def advance(self, lease_id: bytes, tokens: int, layers: int | None, now: float) -> None:
        """Raise the watermark. An unclaimed lease starts to age only once it is full."""
        if lease := self._current(lease_id, now):
            lease.filled = lease.filled.raised(tokens, layers)
            self._publish(lease.slot + leases.MARK, mark_to_word(lease.filled))
            if lease.filled.tokens == lease.tokens and lease.state is LeaseState.FILLING:
                lease.state = LeaseState.LEASED
                if not self._is_claimed(lease):
                    lease.expires = now + self._ttl

    def extend(self, lease_id: bytes, group: int, start: int, blocks: Ints, now: float) -> None:
        """Write a part of a group's table, before the watermark covers it."""
        if lease := self._current(lease_id, now):
            first = lease.room[1].start // 8
            at = first + int(self._shared.words[first + group]) + start
            lease.tables[group][start : start + len(blocks)] = blocks
            self._shared.words[at : at + len(blocks)] = blocks

    def revoke(self, lease_id: bytes, now: float) -> None:
        if lease := self._current(lease_id, now):
            self._end(lease, status.REVOKED)

    def expire(self, now: float) -> None:
        """Look at every lease, and show readers on this host that its owner still runs."""
        self._publish(leases.SWEEPS, self._shared[leases.SWEEPS] + 1)
        for lease_id in list(self._live):
            self._current(lease_id, now)

    def look_at(self, slots: Iterable[int], now: float) -> None:
        for slot in slots:
            if lease := self._by_slot.get(slot):
                self._current(lease.id, now)

    def take_ended(self) -> list[Lease]:
        """Return the leases that have ended since the last call. Their blocks are free."""
        ended, self._ended = self._ended, []
        return ended

    # What a reader does, for those that ask the source's Python.

    def claim(
        self,
        lease_id: bytes,
        pull: bytes,
        reader: int,
        readers: int,
        binding: tuple[str, bytes],
        now: float,
    ) -> Lease:
        """Give a reader its share of the lease. The first claim fixes the pull and its readers."""
        if not pull or not 0 <= reader < readers <= leases.MAX_READERS:
            raise InvalidRequestError(
                f"a claim needs a pull id, and a reader below {readers}, "
                f"of at most {leases.MAX_READERS:,}"
            )
        if lease := self._current(lease_id, now):
            check_binding((lease.model, lease.prompt_digest), binding)
        return self._held(leases.CLAIM, now, lease_id, pull, reader, readers, binding)

    def renew(self, lease_id: bytes, pull: bytes, now: float) -> Lease:
        """Extend a lease, for the pull that claimed it or, without a pull id, for its ticket."""
        return self._held(leases.RENEW, now, lease_id, pull)

    def reading(self, lease_id: bytes, pull: bytes, now: float) -> Lease:
        """Return the lease, if it holds and this pull claimed it."""
        return self._held(leases.CHECK, now, lease_id, pull)

    def confirm(self, lease_id: bytes, pull: bytes, reader: int, now: float) -> None:
        """Release a share, or raise if the lease has ended. If it holds now, it always has."""
        if (share := (lease_id, pull, reader)) not in self._confirmed:
            self._held(leases.CONFIRM, now, *share)
            self._confirmed[share] = None
            if len(self._confirmed) > _REMEMBERED:
                self._confirmed.popitem(last=False)

    def release(self, lease_id: bytes, pull: bytes, reader: int, now: float) -> None:
        """Give back a share. Before a claim anyone may do so, and after it only the readers."""
        if self._current(lease_id, now):
            self._shared.call(leases.RELEASE, pack_reader(lease_id, pull, reader))
            self._current(lease_id, now)

    def _held(self, operation: int, now: float, lease_id: bytes, *reader: Any) -> Lease:
        lease = self._current(lease_id, now)
        status.check(self._shared.call(operation, pack_reader(lease_id, *reader)), "the source")
        assert lease
        self._current(lease_id, now)
        return lease

    # Keeping up with the slots.

    def _current(self, lease_id: bytes, now: float) -> Lease | None:
        """Return a lease if it holds, after counting its readers' renewals and the time."""
        if (lease := self._live.get(lease_id)) is None:
            return None
        if (renewals := self._shared[lease.slot + leases.RENEWALS]) != lease.renewals:
            lease.renewals = renewals
            if lease.state is LeaseState.LEASED or self._is_claimed(lease):
                lease.expires = now + self._ttl
        if lease.expires == math.inf and self._shared[lease.slot + leases.PULL] != lease.word:
            lease.expires = now + self._ttl  # A reader may have died in mid-claim or mid-release.
        if self.ending(lease) or now >= min(lease.expires, lease.deadline):
            self._end(lease, status.EXPIRED)
            return None
        return lease

    def _is_claimed(self, lease: Lease) -> bool:
        return self._shared[lease.slot + leases.PULL] < 0

    def _end(self, lease: Lease, ending: int) -> None:
        """End a lease, unless its readers have, and free its slot. Its word stays until reuse."""
        leases.end(self._shared.address + lease.slot, ending)
        lease.state, lease.tables = self.ending(lease) or LeaseState.REVOKED, ()
        self._publish(lease.slot + leases.SHARES, 0)
        self._free(lease)
        del self._live[lease.id], self._by_slot[lease.slot]
        self._ended.append(lease)

    def _free(self, lease: Lease) -> None:
        self._shares.give(lease.room[0])
        self._tables.give(lease.room[1])

    def _publish(self, offset: int, value: int) -> None:
        leases.publish(self._shared.address + offset, value)
