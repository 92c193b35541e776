"""The blocking client of a worker."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from kvtransfer.client.calls import Calls
from kvtransfer.client.values import Logprobs, Sampling, Step, WorkerInfo
from kvtransfer.errors import KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.rpc.channel import PEER_TIMEOUT, dial
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Address

REQUEST_TIMEOUT = 3600.0


class Prefill:
    """A prefill in progress. Its ticket can be used at once: a pull waits for the KV."""

    def __init__(self, ticket: Ticket, cached_tokens: int, events: Any, address: Address) -> None:
        self.ticket = ticket
        self.cached_tokens = cached_tokens
        """How many of the prompt's tokens were in the worker's prefix cache."""
        self._scores: list[Logprobs] = []
        self._events, self._address = events, address

    def wait(self) -> tuple[Logprobs, ...]:
        """Return once the prompt is computed: if asked for, its logprobs from token 1 on."""
        with typed_errors(self._address):
            for event in self._events:
                self._scores += map(Logprobs.from_proto, event.done.prompt_logprobs)
        return tuple(self._scores)


class WorkerClient:
    """Safe to share among threads. The token defaults to KVTRANSFER_TOKEN."""

    def __init__(
        self, address: str, *, token: str | None = None, peer_timeout: float = PEER_TIMEOUT
    ) -> None:
        self._address = Address.parse(address)
        self._channel = dial(self._address, peer_timeout)
        self._calls = Calls(self._address, self._channel, token, peer_timeout)

    def describe(self) -> WorkerInfo:
        with typed_errors(self._address):
            return WorkerInfo.from_proto(self._calls.describe())

    @contextmanager
    def prefill(
        self,
        prompt: Prompt | Sequence[int],
        *,
        prompt_logprobs: int | None = None,
        request_id: str = "",
        timeout: float = REQUEST_TIMEOUT,
    ) -> Iterator[Prefill]:
        """Have the prompt computed. Leaving the block gives back a ticket that nobody pulled."""
        events = self._calls.prefill(prompt, prompt_logprobs, request_id, timeout)
        ticket = None
        try:
            with typed_errors(self._address):
                first: Any = next(events, None)
                ticket = self._calls.ticket_in(first)
            yield Prefill(ticket, first.cached_tokens, events, self._address)
        finally:
            events.cancel()
            if ticket is not None:
                # If this fails, the lease expires by itself.
                with suppress(KVTransferError), typed_errors(self._address):
                    self._calls.release(ticket)

    def decode(
        self,
        prompt: Prompt | Sequence[int],
        sampling: Sampling,
        ticket: Ticket | None = None,
        *,
        prompt_logprobs: int | None = None,
        request_id: str = "",
        timeout: float = REQUEST_TIMEOUT,
    ) -> Generator[Step, None, None]:
        """Generate from the ticket's KV, or without one from scratch. Closing it cancels.

        KV holds no logits, so with `prompt_logprobs` this worker computes the prompt itself. To
        keep the transfer, ask `prefill` for them instead.
        """
        steps = self._calls.decode(prompt, sampling, ticket, prompt_logprobs, request_id, timeout)
        try:
            with typed_errors(self._address):
                for step in steps:
                    yield Step.from_proto(step)
        finally:
            steps.cancel()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
