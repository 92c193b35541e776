"""The one mapping between our errors and gRPC's statuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc
from grpc import StatusCode

from kvtransfer import errors

_REASON = "kvtransfer-reason"
_CODES: dict[type, StatusCode] = {
    errors.KVTransferError: StatusCode.INTERNAL,
    errors.InvalidRequestError: StatusCode.INVALID_ARGUMENT,
    errors.OverloadedError: StatusCode.RESOURCE_EXHAUSTED,
    errors.TransferError: StatusCode.FAILED_PRECONDITION,
    errors.UnauthenticatedError: StatusCode.UNAUTHENTICATED,
    errors.PeerUnavailableError: StatusCode.UNAVAILABLE,
    errors.DeadlineExceededError: StatusCode.DEADLINE_EXCEEDED,
}


def kinds(base: type[errors.KVTransferError]) -> list[type[errors.KVTransferError]]:
    """Return an error's class, and all that derive from it."""
    return [base, *(kind for child in base.__subclasses__() for kind in kinds(child))]


def from_reason(reason: str, message: str) -> errors.KVTransferError:
    """Rebuild a peer's error. A reason from a newer release gives the base class."""
    named = (kind for kind in kinds(errors.KVTransferError) if kind.reason == reason)
    return next(named, errors.KVTransferError)(message)


def abort(context: grpc.ServicerContext, error: errors.KVTransferError) -> NoReturn:
    context.set_trailing_metadata(((_REASON, error.reason),))
    context.abort(next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), str(error))


@contextmanager
def typed_errors(peer: object) -> Iterator[None]:
    """Turn a failed call, blocking or asyncio, into the error that the peer raised."""
    try:
        yield
    except grpc.RpcError as error:
        raise _rebuild(error, peer) from None


def _rebuild(failed: Any, peer: object) -> errors.KVTransferError:
    for key, value in failed.trailing_metadata() or ():
        if key == _REASON:
            return from_reason(value, failed.details())
    if failed.code() == StatusCode.DEADLINE_EXCEEDED:
        return errors.PeerUnavailableError(f"{peer} did not answer in time")
    if failed.code() == StatusCode.RESOURCE_EXHAUSTED:
        # gRPC gives one code to too many calls, which passes, and to a message that never fits.
        if "larger than max" in failed.details():  # Clients see this one, so it names no peer.
            return errors.InvalidRequestError(f"a call is too large: {failed.details()}")
        return errors.OverloadedError(f"{peer} refused the call: {failed.details()}")
    if failed.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.UNIMPLEMENTED):
        return errors.PeerUnavailableError(f"{peer} is unavailable: {failed.details()}")
    return errors.KVTransferError(f"{peer} failed with {failed.code().name}: {failed.details()}")
