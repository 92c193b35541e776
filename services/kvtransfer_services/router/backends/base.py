"""The contract between the dispatch loop and the code for one kind of engine."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self, TypeVar

from kvtransfer import KVTransferError, Prompt, Sampling, Ticket
from kvtransfer_services.router.fleet.index import Chains, KeySpace
from kvtransfer_services.router.fleet.worker import RemoteWorker, Reservation
from kvtransfer_services.router.scheduling.admission import GroupAffinity
from kvtransfer_services.router.scheduling.policy import Pick
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.status.metrics import RouterMetrics
from kvtransfer_services.router.status.record import RequestRecord

log = logging.getLogger(__name__)

_Offer = TypeVar("_Offer")

PROMPTS_AT_ONCE = 64
"""The most that one request with many prompts has on the workers."""


@dataclass(frozen=True)
class WorkerRequest:
    """Asks the workers for one prompt's `n` samples. Its length is that of its context."""

    id: str
    prompt: Prompt
    sampling: Sampling | None
    """Has a seed and max_tokens, so that any worker gives the same tokens. None only scores."""
    n: int = 1
    prompt_logprobs: int | None = None
    generated: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.prompt) + len(self.generated)

    @cached_property
    def context(self) -> Prompt:
        """The tokens whose KV is needed: the prompt, and what another worker has generated."""
        if not self.generated:
            return self.prompt
        return replace(self.prompt, tokens=(*self.prompt.tokens, *self.generated))

    @cached_property
    def chains(self) -> Chains:
        return Chains(self.context)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + ((self.sampling and self.sampling.max_tokens) or 0)

    @property
    def is_scored(self) -> bool:
        return self.prompt_logprobs is not None

    def uncached(self, cached: int) -> int:
        """Count the tokens left to compute. Scores need logits, which no cache holds."""
        return len(self) - (0 if self.is_scored else cached)

    def resumed(self, sample: int, tokens: Sequence[int]) -> Self:
        """Return the request that carries one sample on from the tokens that it has."""
        return replace(
            self,
            id=f"{self.id}-{sample}" if self.n > 1 else self.id,
            sampling=self.sampling and replace(self.sampling, sample=sample),
            n=1,
            prompt_logprobs=None if tokens else self.prompt_logprobs,
            generated=tuple(tokens),
        )


@dataclass(eq=False)
class Attempt:
    """The way of one prompt to its first output, over as many workers as that takes.

    If its answer then breaks off, each part that is left gets a new attempt.
    """

    record: RequestRecord
    metrics: RouterMetrics
    affinity: GroupAffinity
    failed: set[RemoteWorker] = field(default_factory=set)
    """The workers that have failed this prompt. Their reports may not yet say so."""
    refusal: tuple[RemoteWorker, KVTransferError] | None = None
    """A prefill worker's refusal. It counts as a failure once decode has served the request."""
    stored: Mapping[KeySpace, int] = field(default_factory=dict)
    """How many of the prompt's tokens the store holds."""
    decode: Pick[RemoteWorker] = field(init=False)
    """The decode worker that is being tried."""
    prefill_leg: AsyncExitStack = field(default_factory=AsyncExitStack)
    """Closing this frees all that the prefill worker holds. It closes after each try."""
    has_output: bool = False
    """Set by the backend with its first output. From then on the prompt cannot start over."""

    def on_failure(self, worker: RemoteWorker, error: KVTransferError) -> None:
        log.warning("leaving %s worker %s: %s", worker.role, worker.address, error)
        self.metrics.failovers.labels(worker.role, error.reason).inc()
        self.record.on_failure(
            "decode" if worker is self.decode.worker else "prefill", error.reason
        )
        self.failed.add(worker)


@asynccontextmanager
async def held_prefix(
    attempt: Attempt, prompt: Prompt, prefill: RemoteWorker, cached: int, settings: RouterSettings
) -> AsyncIterator[Ticket | None]:
    """Get a ticket for the start of a prompt, if a decode worker holds more of it than `prefill`.

    Leave the block once prefill has given its own ticket, which it does only after that pull.
    """
    holder, ticket = attempt.decode.holder, None
    pays = attempt.decode.held - cached >= max(settings.min_remote_tokens, 1)
    # Prefill takes KV only of its own model and dtype.
    pays &= holder.space[:2] == prefill.space[:2]
    async with AsyncExitStack() as held:
        # While another prefill worker failed, the holder may have left and its client been closed.
        if pays and holder.state == "ready" and holder not in attempt.failed:
            held.enter_context(Reservation(holder, requests=0))
            with suppress(KVTransferError, TimeoutError):  # Then prefill computes those tokens too.
                async with asyncio.timeout(settings.peer_timeout):
                    ticket = await held.enter_async_context(holder.client.offer_cached(prompt))
        yield ticket


@dataclass(eq=False)
class PrefillFailedError(Exception):
    """The prefill leg failed while the decode leg needed it. The decode worker is not at fault."""

    worker: RemoteWorker
    error: KVTransferError


class EngineBackend(Protocol[_Offer]):
    """Sends the two legs of one prompt to one kind of engine. It never chooses a worker or retries
    on another: it raises `KVTransferError`, and the dispatch loop does the rest."""

    request: WorkerRequest

    @property
    def seats(self) -> int:
        """How many requests the decode worker makes of it."""
        return 1

    def prefers(self, decode: RemoteWorker) -> bool:
        """Say whether a decode worker suits this prompt. If none does, any may be tried."""
        return True

    def can_split(self, attempt: Attempt) -> bool:
        """Say whether a prefill worker could be of any use to a decode worker that needs none."""

    def can_prefill(self, attempt: Attempt, worker: RemoteWorker) -> bool:
        """Say whether this one can prefill the prompt for the attempt's decode worker."""
        return True

    async def prefill(self, attempt: Attempt, load: Reservation, cached: int) -> _Offer | None:
        """Send the prefill leg to `load.worker`, and return what decode needs to find the KV.

        Return as early as the engine lets decode be called: with a ticket, or at once if both legs
        run together. Put whatever must be freed on `attempt.prefill_leg`. Wait for the prompt
        inside `with load:`. The worker is thought to hold `cached` of its tokens.
        """

    async def decode(self, attempt: Attempt, offer: _Offer | None) -> None:
        """Send the decode leg, and deliver the answer. Without an offer, it computes the prompt.

        Close `attempt.prefill_leg` at the first output, since decode will pull nothing after that.
        """

    def remainder(self) -> Sequence[Self] | None:
        """Return what is left of an answer that broke off, or None if it cannot be resumed."""
