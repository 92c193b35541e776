"""Every error that kvtransfer raises. A `reason` names it on the wire and in counters."""

from typing import ClassVar


class KVTransferError(Exception):
    reason: ClassVar[str] = "internal"


class ConfigError(KVTransferError):
    """A setting that the user must change."""

    reason = "config"


class UnsupportedModelError(ConfigError):
    reason = "unsupported_model"


class LayoutError(ConfigError):
    """A layout contradicts itself or the tensors that it describes."""

    reason = "layout"


class InvalidRequestError(KVTransferError):
    """The request cannot succeed, here or anywhere."""

    reason = "invalid_request"


class OverloadedError(KVTransferError):
    """The request may succeed later, or elsewhere."""

    reason = "overloaded"


class TransferError(KVTransferError):
    """A pull gave no KV. Its blocks hold nothing of use, and the prompt must be computed."""

    reason = "transfer"


class UnauthenticatedError(TransferError):
    reason = "unauthenticated"


class IncompatibleLayoutsError(TransferError):
    reason = "incompatible_layouts"


class InvalidTicketError(TransferError):
    """Malformed, wrongly signed, or naming an address that we may not dial."""

    reason = "invalid_ticket"


class ModelMismatchError(InvalidTicketError):
    reason = "model_mismatch"


class PromptMismatchError(InvalidTicketError):
    reason = "prompt_mismatch"


class TicketReplayedError(InvalidTicketError):
    reason = "ticket_replayed"


class LeaseLostError(TransferError):
    """The source no longer holds the offered blocks."""

    reason = "lease_lost"


class LeaseExpiredError(LeaseLostError):
    reason = "lease_expired"


class LeaseRevokedError(LeaseLostError):
    reason = "lease_revoked"


class PeerUnavailableError(TransferError):
    """The peer is dead, unreachable or silent."""

    reason = "peer_unavailable"


class TransportUnavailableError(TransferError):
    reason = "transport_unavailable"


class CorruptDataError(TransferError):
    reason = "corrupt_data"


class DeadlineExceededError(TransferError):
    reason = "deadline_exceeded"


class PullCancelledError(TransferError):
    reason = "cancelled"


class QuarantinedError(KVTransferError):
    """A write to the pull's blocks may still land. Reuse them only once the pull is done.

    It is no TransferError, so that a handler which recomputes into the blocks does not catch it.
    """

    reason = "quarantined"
