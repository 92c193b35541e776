"""Every error that kvtransfer raises. A `reason` names it on the wire and in counters."""

from typing import ClassVar


class KVTransferError(Exception):
    """The base of all our errors."""

    reason: ClassVar[str] = "internal"

    def __init_subclass__(cls, reason: str = "") -> None:
        super().__init_subclass__()
        cls.reason = reason or cls.reason


class ConfigError(KVTransferError, reason="config"):
    """A setting is wrong, and the user must change it."""


class UnsupportedModelError(ConfigError, reason="unsupported_model"):
    """The model's architecture or its cache is not one that we know."""


class LayoutError(ConfigError, reason="layout"):
    """A layout contradicts itself or the tensors that it describes."""


class InvalidRequestError(KVTransferError, reason="invalid_request"):
    """The request cannot succeed, here or anywhere."""


class OverloadedError(KVTransferError, reason="overloaded"):
    """The peer is full. The request may succeed later, or elsewhere."""


class TransferError(KVTransferError, reason="transfer"):
    """A pull gave no KV. Its blocks hold nothing of use, and the prompt must be computed."""


class UnauthenticatedError(TransferError, reason="unauthenticated"):
    """The cluster token is missing or wrong."""


class IncompatibleLayoutsError(TransferError, reason="incompatible_layouts"):
    """The sources' layouts cannot fill the destination's."""


class InvalidTicketError(TransferError, reason="invalid_ticket"):
    """The ticket is malformed, wrongly signed, or names an address that we may not dial."""


class ModelMismatchError(InvalidTicketError, reason="model_mismatch"):
    """The KV is of a model with another fingerprint."""


class PromptMismatchError(InvalidTicketError, reason="prompt_mismatch"):
    """The KV is of other tokens, or of another salt, adapter or media."""


class TicketReplayedError(InvalidTicketError, reason="ticket_replayed"):
    """Another pull has claimed the ticket."""


class LeaseLostError(TransferError, reason="lease_lost"):
    """The source no longer holds the offered blocks."""


class LeaseExpiredError(LeaseLostError, reason="lease_expired"):
    """The lease was not renewed in time, or reached its deadline."""


class LeaseRevokedError(LeaseLostError, reason="lease_revoked"):
    """The source took its blocks back."""


class PeerUnavailableError(TransferError, reason="peer_unavailable"):
    """The peer is dead, unreachable or silent."""


class TransportUnavailableError(TransferError, reason="transport_unavailable"):
    """No allowed transport works between the two sides."""


class CorruptDataError(TransferError, reason="corrupt_data"):
    """What arrived is damaged or malformed."""


class DeadlineExceededError(TransferError, reason="deadline_exceeded"):
    """The pull did not end within its timeout."""


class PullCancelledError(TransferError, reason="cancelled"):
    """The pull was cancelled, or its connector was closed."""


class QuarantinedError(KVTransferError, reason="quarantined"):
    """A write to the pull's blocks may still land. Reuse them only once the pull is done.

    It is no TransferError, so that a handler which recomputes into the blocks does not catch it.
    """
