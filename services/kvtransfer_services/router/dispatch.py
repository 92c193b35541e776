"""The one loop that every prompt passes through: choose workers, call them, retry, and record."""

import asyncio
from collections.abc import Iterator
from time import monotonic
from typing import Any

from kvtransfer import InvalidRequestError, KVTransferError
from kvtransfer_services.router.backends.base import Attempt, EngineBackend, PrefillFailedError
from kvtransfer_services.router.fleet.fleet import Fleet
from kvtransfer_services.router.fleet.worker import RemoteWorker, Reservation
from kvtransfer_services.router.http.responses import WorkerRefusedError
from kvtransfer_services.router.scheduling.admission import Admission, GroupAffinity
from kvtransfer_services.router.scheduling.policy import Balancer, Pick, policy_named
from kvtransfer_services.router.scheduling.shares import SeatShares
from kvtransfer_services.router.scheduling.stored import StoredPrefixes
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.status.metrics import RouterMetrics
from kvtransfer_services.router.status.record import RECORD, RequestRecord

BACKOFF = (0.0, 0.05, 0.25)
"""The seconds before each retry. A new token starts the count again."""
PREFILL_TRIES = 2


class Dispatcher:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self.fleet, self.settings = fleet, settings
        shares = SeatShares(settings.headroom if settings.max_queued else 0)
        self._admission = Admission(
            fleet, settings.max_queued, settings.queue_timeout, settings.peer_timeout, shares
        )
        policy = policy_named(settings.policy)
        self._to_prefill, self._to_decode = Balancer(policy), Balancer(policy)
        self.store = StoredPrefixes(settings.store, settings.trust) if settings.store else None
        self.metrics = RouterMetrics(fleet, self._admission)

    async def dispatch(
        self, backend: EngineBackend[Any], affinity: GroupAffinity, *, is_first: bool = True
    ) -> None:
        """Serve the backend's prompt. Cancelling frees its blocks on every worker.

        Of a request's prompts, only the one that `is_first` is recorded.
        """
        record = (RECORD.get(None) if is_first else None) or RequestRecord()
        request, attempt = backend.request, Attempt(record, self.metrics, affinity)
        if record.id:
            record.prompt_tokens = len(request.prompt)
            self.metrics.recent.append(record)
        if self.store and not request.is_scored:
            workers = [*self.fleet.ready["prefill"], *self.fleet.ready["decode"]]
            attempt.stored = await self.store.lookup(request.context, workers)
        record.queued = monotonic()
        await self._serve(backend, attempt)

    async def _serve(self, backend: EngineBackend[Any], attempt: Attempt) -> None:
        """Try workers until one gives output. If that one then fails, serve what is left."""
        request, pauses = backend.request, iter(BACKOFF)
        affinity, failed = attempt.affinity, attempt.failed
        while not attempt.has_output:
            vacant = await self._admission.enter(
                request.max_length, backend.seats, affinity, is_retry=bool(failed)
            )
            had_room, workers = monotonic(), self._decode_candidates(backend, attempt, vacant)
            pick = self._to_decode.pick(workers, request.chains, len(request), attempt.stored)
            attempt.decode, worker = pick, pick.worker
            attempt.record.on_decode_chosen(pick, self.settings.policy, had_room)
            load = Reservation(worker, len(request), requests=backend.seats)
            share = self._admission.shares.holding(affinity.client, backend.seats)
            try:
                with load, share, affinity.calling(worker):
                    return await self._call(backend, attempt)
            except PrefillFailedError as prefill:
                attempt.on_failure(prefill.worker, prefill.error)
            except InvalidRequestError:
                raise
            except KVTransferError as error:
                rest = backend.remainder() if attempt.has_output else [backend]
                if rest == []:  # It failed only after the whole answer.
                    return None
                pause = 0 if attempt.has_output else next(pauses, None)
                if rest is None or pause is None:
                    raise type(error)(f"decode worker {worker.address}: {error}") from None
                attempt.on_failure(worker, error)
                await asyncio.sleep(pause)
        try:
            async with asyncio.TaskGroup() as samples:
                for each in rest or ():
                    onward = Attempt(attempt.record, self.metrics, affinity, failed={worker})
                    samples.create_task(self._serve(each, onward))
        except* KVTransferError as errors:
            raise errors.exceptions[0] from None

    def _decode_candidates(
        self, backend: EngineBackend[Any], attempt: Attempt, vacant: list[RemoteWorker]
    ) -> list[RemoteWorker]:
        """Prefer the workers that suit the prompt, even if full, and those that have not failed."""
        sound = [worker for worker in vacant if worker not in attempt.failed] or vacant
        ready = attempt.affinity.among(self.fleet.ready["decode"])
        return [*filter(backend.prefers, sound)] or [*filter(backend.prefers, ready)] or sound

    async def _call(self, backend: EngineBackend[Any], attempt: Attempt) -> None:
        """Send both legs. If no prefill worker takes the prompt, decode computes it."""
        request, offer = backend.request, None
        async with attempt.prefill_leg as leg:
            for pick in self._prefill_picks(backend, attempt):
                worker, cached = pick.worker, pick.cached
                attempt.record.on_prefill_called(pick, self.settings.policy)
                worker.computed += (uncached := request.uncached(cached))
                leg.callback(worker.expect(request.chains[worker.space]))
                load = leg.enter_context(Reservation(worker, uncached))
                try:
                    offer = await backend.prefill(attempt, load, cached)
                    break
                except WorkerRefusedError as error:
                    attempt.refusal = worker, KVTransferError(error.message)
                    break
                except KVTransferError as error:
                    await leg.aclose()
                    attempt.on_failure(worker, error)
            await backend.decode(attempt, offer)
        if attempt.refusal:
            attempt.on_failure(*attempt.refusal)

    def _prefill_picks(
        self, backend: EngineBackend[Any], attempt: Attempt
    ) -> Iterator[Pick[RemoteWorker]]:
        """Choose the prefill workers to try, each only once the one before has failed.

        For a decode worker that needs one, even a full or a failed one is better than none.
        """
        request, is_needed = backend.request, attempt.decode.worker.needs_prefill
        is_short = request.uncached(attempt.decode.cached) < self.settings.min_remote_tokens
        record = attempt.record
        if attempt.affinity.holder:
            record.alone = "decode has the stored response that it continues"
        elif is_short and not is_needed:
            record.alone = "decode lacked fewer tokens than --min-remote-tokens"
        elif not (is_needed or backend.can_split(attempt)):
            record.alone = "no ticket can serve such a request"
        else:
            yield from self._prefill_tries(backend, attempt, is_needed)

    def _prefill_tries(
        self, backend: EngineBackend[Any], attempt: Attempt, is_needed: bool
    ) -> Iterator[Pick[RemoteWorker]]:
        request = backend.request
        for _ in range(PREFILL_TRIES):
            ready = attempt.affinity.among(self.fleet.ready["prefill"])
            group = [
                w
                for w in ready
                if w is not attempt.decode.worker and backend.can_prefill(attempt, w)
            ]
            sound = [worker for worker in group if worker not in attempt.failed]
            vacant = [worker for worker in sound if worker.has_room(len(request))]
            if not (vacant := (vacant or sound or group) if is_needed else vacant):
                attempt.record.alone = "no prefill worker was ready and had room"
                return
            yield self._to_prefill.pick(vacant, request.chains, len(request), attempt.stored)
