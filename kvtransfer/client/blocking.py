"""The blocking client of a worker."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar

from kvtransfer.client.calls import Calls
from kvtransfer.client.values import Logprobs, Report, Sampling, Step, WorkerInfo
from kvtransfer.errors import KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.rpc.channel import PEER_TIMEOUT, dial
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Address, Trust

REQUEST_TIMEOUT = 3600.0

_Value = TypeVar("_Value")


class Prefill:
    """A prefill in progress. Its ticket can be used at once: a pull waits for the KV."""

    def __init__(self, ticket: Ticket, cached_tokens: int, events: Any, address: Address) -> None:
        self.ticket = ticket
        self.cached_tokens = cached_tokens
        """How many of the prompt's tokens the worker had cached, or pulled."""
        self._scores: list[Logprobs] = []
        self._events, self._address = events, address

    def wait(
        self, *, on_progress: Callable[[int], object] = lambda tokens: None
    ) -> tuple[Logprobs, ...]:
        """Return once the prompt is computed: if asked for, its logprobs from token 1 on.

        `on_progress` hears how many of its tokens are computed so far.
        """
        with typed_errors(self._address):
            for event in self._events:
                if event.HasField("watermark"):
                    on_progress(event.watermark.tokens)
                self._scores += map(Logprobs.from_proto, event.done.prompt_logprobs)
        return tuple(self._scores)


class WorkerClient:
    """Safe to share among threads. `trust` defaults to the environment's."""

    def __init__(
        self, address: str, *, trust: Trust | None = None, peer_timeout: float = PEER_TIMEOUT
    ) -> None:
        self._address, trust = Address.parse(address), trust or Trust.from_environment()
        self._channel = dial(self._address, trust, peer_timeout)
        self._calls = Calls(self._address, self._channel, trust, peer_timeout)

    def describe(self) -> WorkerInfo:
        with typed_errors(self._address):
            return WorkerInfo.from_proto(self._calls.describe())

    def watch(self) -> Generator[Report, None, None]:
        """The worker's whole state, and then each change of its cache or load."""
        return self._read(self._calls.watch, Report.from_proto)

    @contextmanager
    def offer_cached(
        self, prompt: Prompt | Sequence[int], *, timeout: float = REQUEST_TIMEOUT
    ) -> Iterator[Ticket | None]:
        """A ticket for as much of the prompt as is cached. Leaving the block revokes it."""
        call = partial(self._calls.offer_cached, prompt, timeout)
        with closing(self._read(call, Ticket.from_proto)) as tickets:
            yield next(tickets, None)

    @contextmanager
    def prefill(
        self,
        prompt: Prompt | Sequence[int],
        ticket: Ticket | None = None,
        *,
        prompt_logprobs: int | None = None,
        to_store: bool = False,
        request_id: str = "",
        timeout: float = REQUEST_TIMEOUT,
    ) -> Iterator[Prefill]:
        """Have the prompt computed. Leaving the block gives back a ticket that nobody pulled.

        With a `ticket` from `offer_cached`, the worker pulls that much instead of computing it.
        With `to_store`, `wait` returns only once the worker's store has had the prompt.
        """
        events = self._calls.prefill(prompt, ticket, prompt_logprobs, to_store, request_id, timeout)
        offered = None
        try:
            with typed_errors(self._address):
                first: Any = next(events, None)
                offered = self._calls.ticket_in(first)
            yield Prefill(offered, first.cached_tokens, events, self._address)
        finally:
            events.cancel()
            if offered is not None:
                # If this fails, the lease expires by itself.
                with suppress(KVTransferError), typed_errors(self._address):
                    self._calls.release(offered)

    def decode(
        self,
        prompt: Prompt | Sequence[int],
        sampling: Sampling | None,
        ticket: Ticket | None = None,
        *,
        n: int = 1,
        generated: Sequence[int] = (),
        prompt_logprobs: int | None = None,
        request_id: str = "",
        timeout: float = REQUEST_TIMEOUT,
    ) -> Generator[Step, None, None]:
        """Generate from the ticket's KV, or without one from scratch. Closing it cancels.

        The steps of `n` samples are interleaved. To carry on from what was `generated` elsewhere,
        keep the prompt and the sampling as they were; a ticket must then cover both.

        KV holds no logits, so with `prompt_logprobs` this worker computes the prompt itself. To
        keep the transfer, ask `prefill` for them instead. With no `sampling`, it only scores.
        """
        asked = prompt, sampling, ticket, n, generated, prompt_logprobs, request_id, timeout
        return self._read(partial(self._calls.decode, *asked), Step.from_proto)

    def drop(self, request_id: str, sample: int) -> None:
        """End one sample of this client's `decode`, after its first step. The others go on."""
        with typed_errors(self._address):
            self._calls.drop(request_id, sample)

    def _read(
        self, start: Callable[[], Any], parse: Callable[[Any], _Value]
    ) -> Generator[_Value, None, None]:
        """The call starts with the first read, so that one which is never read holds nothing."""
        call = start()
        try:
            with typed_errors(self._address):
                yield from map(parse, call)
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
