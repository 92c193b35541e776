"""How a native call fails. The numbers cross the wire, so each keeps its meaning."""

from kvtransfer import errors

UNKNOWN = -1
"""The source knows no such lease."""
EXPIRED = -2
REVOKED = -3
USED = -4
"""The lease ended when the readers of its pull had left."""
GIVEN_BACK = -5
"""The lease ended without a claim."""
MISMATCH = -6
"""The lease is for another model or another prompt."""
REPLAYED = -7
NOT_CLAIMED = -8
"""Another pull has claimed the lease, or none has."""
NO_SHARE = -9
"""This reader has left, or never came."""
INVALID = -10
"""A request is malformed, or reaches outside the filled blocks of its lease."""
BUSY = -11
"""Every send buffer of the source is in use."""
DAMAGED = -12
"""A message failed its checksum."""
BROKEN = -13
"""The connection takes no more messages."""
UNREADABLE = -14
"""The source's process cannot be read."""
DEVICE = -15
"""A CUDA call failed."""
CANCELLED = -16
NO_MEMORY = -17

_ERRORS: dict[int, tuple[type[errors.TransferError], str]] = {
    UNKNOWN: (errors.LeaseLostError, "the source knows no such lease"),
    EXPIRED: (
        errors.LeaseExpiredError,
        "the lease expired; pull or renew within the ticket's ttl, and before its deadline",
    ),
    REVOKED: (errors.LeaseRevokedError, "the source revoked the lease"),
    USED: (errors.TicketReplayedError, "the ticket was already used; it is good for one pull"),
    GIVEN_BACK: (errors.LeaseLostError, "the ticket was given back"),
    MISMATCH: (errors.InvalidTicketError, "the ticket is for another model or prompt"),
    REPLAYED: (
        errors.TicketReplayedError,
        "the ticket was already claimed; it is good for one pull",
    ),
    NOT_CLAIMED: (errors.TicketReplayedError, "the ticket was not claimed by this pull"),
    NO_SHARE: (errors.LeaseLostError, "this reader holds no share of the lease"),
    INVALID: (
        errors.TransferError,
        "{} refused a request that is malformed, or reaches outside the filled blocks of its lease",
    ),
    DAMAGED: (errors.CorruptDataError, "a message to or from {} failed its checksum"),
    BROKEN: (errors.PeerUnavailableError, "the connection to {} is broken"),
    UNREADABLE: (errors.PeerUnavailableError, "the memory of {} cannot be read"),
    DEVICE: (errors.TransferError, "a CUDA call failed while KV was copied"),
    NO_MEMORY: (errors.TransferError, "memory ran out while KV was copied"),
    CANCELLED: (errors.PullCancelledError, "the pull has ended"),
}


def error_of(status: int, peer: object) -> errors.TransferError:
    kind, message = _ERRORS.get(status, (errors.TransferError, f"{{}} failed with status {status}"))
    return kind(message.format(peer))


def check(result: int, peer: object) -> int:
    """Return a native call's result, or raise if it is a status."""
    if result < 0:
        raise error_of(result, peer)
    return result
