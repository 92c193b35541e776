"""The source's handle on one offer."""

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from kvtransfer.errors import InvalidRequestError
from kvtransfer.rpc.ticket import Ticket


class Offer:
    """Until it is done, leave its blocks alone: neither free them nor change a filled token."""

    def __init__(
        self,
        ticket: Ticket,
        ended: Future[str],
        advance: Callable[[int, int | None], None],
        revoke: Callable[[], None],
    ) -> None:
        self.ticket = ticket
        self._ended, self._advance, self._revoke = ended, advance, revoke

    def advance(self, tokens: int, *, layers: int | None = None) -> None:
        """Say that the first `tokens` tokens are written, or queued on the current CUDA stream.

        With `layers`, so far only in the model's layers below that number. It does not block.
        """
        if layers is not None and not 0 <= layers < 1 << 31:
            raise InvalidRequestError(f"layers is {layers}; it must be 0 or more")
        if not 0 <= tokens <= self.ticket.tokens:
            raise InvalidRequestError(
                f"cannot fill {tokens} of {self.ticket.tokens} offered tokens"
            )
        self._advance(tokens, layers)

    def revoke(self) -> None:
        """Take the blocks back. From this call's return, no pull of them can be confirmed."""
        self._revoke()

    def done(self) -> bool:
        return self._ended.done()

    def wait(self, timeout: float | None = None) -> str:
        """Wait until the blocks are free. Returns "released", "expired" or "revoked".

        After `timeout` it raises the built-in TimeoutError, and the offer stays as it is.
        """
        return self._ended.result(timeout)

    def add_done_callback(self, callback: Callable[["Offer"], object]) -> None:
        """It may run on any thread, and must not block."""
        self._ended.add_done_callback(lambda _: callback(self))

    def __await__(self) -> Generator[Any, None, str]:
        return asyncio.shield(asyncio.wrap_future(self._ended)).__await__()
