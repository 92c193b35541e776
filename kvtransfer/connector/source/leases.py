"""The lease table. It is pure: every call is told the time, and nothing here blocks.

    FILLING -> LEASED -> RELEASED | EXPIRED | REVOKED

While a lease is in one of the first two states, no byte below its watermark changes. The other
three are final.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from kvtransfer.errors import (
    InvalidRequestError,
    LeaseExpiredError,
    LeaseLostError,
    LeaseRevokedError,
    TicketReplayedError,
)
from kvtransfer.layout import Ints
from kvtransfer.plan import Watermark
from kvtransfer.rpc.ticket import check_binding

_REMEMBERED = 4096
"""How many ended leases are kept, only so that a late caller learns why it is refused."""


class LeaseState(StrEnum):
    FILLING = "filling"
    LEASED = "leased"
    RELEASED = "released"
    EXPIRED = "expired"
    REVOKED = "revoked"


@dataclass(eq=False)
class Lease:
    """A source's promise to keep one prompt's blocks unchanged, and who is reading them."""

    id: bytes
    prompt_digest: bytes
    tokens: int
    tables: Sequence[Ints]
    deadline: float
    """The time past which no renewal reaches."""
    model: str = ""
    """The table's fingerprint when the lease was opened."""
    expires: float = float("inf")
    state: LeaseState = LeaseState.FILLING
    filled: Watermark = Watermark()
    pull: bytes = b""
    readers: int = 0
    claimed: set[int] = field(default_factory=set)
    confirmed: set[int] = field(default_factory=set)
    left: set[int] = field(default_factory=set)


class LeaseTable:
    """All of one source's leases. The caller holds the lock and gives the time."""

    def __init__(self, model: str, ttl: float) -> None:
        self.model, self._ttl = model, ttl
        self._live: dict[bytes, Lease] = {}
        self._past: OrderedDict[bytes, Lease] = OrderedDict()
        self._ended: list[Lease] = []

    def __len__(self) -> int:
        return len(self._live)

    def open(self, lease: Lease) -> None:
        lease.model, self._live[lease.id] = self.model, lease

    def advance(self, lease_id: bytes, tokens: int, layers: int | None, now: float) -> None:
        """Raise the watermark. An unclaimed lease starts to age only once it is full."""
        if lease := self._current(lease_id, now):
            lease.filled = lease.filled.raised(tokens, layers)
            if lease.filled.tokens == lease.tokens and lease.state is LeaseState.FILLING:
                lease.state = LeaseState.LEASED
                if not lease.pull:
                    lease.expires = now + self._ttl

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
        if not pull or not 0 <= reader < readers:
            raise InvalidRequestError(f"a claim needs a pull id and a reader below {readers}")
        lease = self._held(lease_id, now)
        check_binding((lease.model, lease.prompt_digest), binding)
        taken = lease.pull and (lease.pull, lease.readers) != (pull, readers)
        if taken or reader in lease.claimed or reader in lease.left:
            raise TicketReplayedError("the ticket was already claimed; it is good for one pull")
        lease.pull, lease.readers, lease.expires = pull, readers, now + self._ttl
        lease.claimed.add(reader)
        return lease

    def renew(self, lease_id: bytes, pull: bytes, now: float) -> Lease:
        """Extend a lease, for the pull that claimed it or, without a pull id, before any claim."""
        lease = self.reading(lease_id, pull, now) if pull else self._held(lease_id, now)
        if lease.pull or lease.state is LeaseState.LEASED:
            lease.expires = now + self._ttl
        return lease

    def reading(self, lease_id: bytes, pull: bytes, now: float) -> Lease:
        """Return the lease, if it holds and this pull claimed it."""
        lease = self._held(lease_id, now)
        if not pull or lease.pull != pull:
            raise TicketReplayedError("the ticket was not claimed by this pull")
        return lease

    def confirm(self, lease_id: bytes, pull: bytes, reader: int, now: float) -> None:
        """Release a share, or raise if the lease has ended. If it holds now, it always has."""
        known = self._live.get(lease_id) or self._past.get(lease_id)
        if known and known.pull == pull and reader in known.confirmed:
            return
        lease = self.reading(lease_id, pull, now)
        if reader not in lease.claimed or reader in lease.left:
            raise LeaseLostError(f"reader {reader} holds no share of the lease")
        lease.confirmed.add(reader)
        self.release(lease_id, pull, reader, now)

    def release(self, lease_id: bytes, pull: bytes, reader: int, now: float) -> None:
        """Give back a share. Before a claim anyone may do so, and after it only the readers."""
        if lease := self._current(lease_id, now):
            if lease.pull == pull and 0 <= reader < lease.readers:
                lease.left.add(reader)
            if len(lease.left) == lease.readers:
                self._end(lease, LeaseState.RELEASED)

    def revoke(self, lease_id: bytes, now: float) -> None:
        if lease := self._current(lease_id, now):
            self._end(lease, LeaseState.REVOKED)

    def expire(self, now: float) -> None:
        for lease_id in list(self._live):
            self._current(lease_id, now)

    def take_ended(self) -> list[Lease]:
        """Return the leases that have ended since the last call. Their blocks are free."""
        ended, self._ended = self._ended, []
        return ended

    def _current(self, lease_id: bytes, now: float) -> Lease | None:
        lease = self._live.get(lease_id)
        if lease is not None and now >= min(lease.expires, lease.deadline):
            self._end(lease, LeaseState.EXPIRED)
            return None
        return lease

    def _held(self, lease_id: bytes, now: float) -> Lease:
        if lease := self._current(lease_id, now):
            return lease
        past = self._past.get(lease_id)
        if past is None:
            raise LeaseLostError("the source knows no such lease")
        if past.state is LeaseState.EXPIRED:
            raise LeaseExpiredError(
                f"the lease expired; pull or renew within {self._ttl:g} s, and before its deadline"
            )
        if past.state is LeaseState.REVOKED:
            raise LeaseRevokedError("the source revoked the lease")
        if past.pull:
            raise TicketReplayedError("the ticket was already used; it is good for one pull")
        raise LeaseLostError("the ticket was given back")

    def _end(self, lease: Lease, state: LeaseState) -> None:
        lease.state, lease.tables = state, ()
        self._past[lease.id] = self._live.pop(lease.id)
        self._ended.append(lease)
        if len(self._past) > _REMEMBERED:
            self._past.popitem(last=False)
