"""The one loop that every prompt passes through: choose workers, call them, retry, and record."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from kvtransfer.errors import InvalidRequestError, KVTransferError
from kvtransfer_services.router.backends.base import Attempt, EngineBackend, PrefillFailedError
from kvtransfer_services.router.fleet.fleet import ROLES, Fleet
from kvtransfer_services.router.fleet.index import KeySpace
from kvtransfer_services.router.fleet.worker import RemoteWorker, Reservation
from kvtransfer_services.router.http.errors import WorkerRefusedError
from kvtransfer_services.router.scheduling.admission import Admission, GroupAffinity
from kvtransfer_services.router.scheduling.policy import Balancer, Pick, policy_named
from kvtransfer_services.router.scheduling.stored import StoredPrefixes
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.status.metrics import RouterMetrics
from kvtransfer_services.router.status.record import RECORD, RequestRecord

log = logging.getLogger(__name__)

BACKOFF = (0.0, 0.05, 0.25)
"""The seconds before each retry. A new token starts the count again."""
PREFILL_TRIES = 2


class Dispatcher:
    """Serves prompts on a fleet's workers, whatever engine they run."""

    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self.fleet, self.settings = fleet, settings
        self._admission = Admission(
            fleet, settings.max_queued, settings.queue_timeout, settings.peer_timeout
        )
        self._balancers = {role: Balancer(policy_named(settings.policy)) for role in ROLES}
        self.store = StoredPrefixes(settings.store, settings.trust) if settings.store else None
        self.metrics = RouterMetrics(fleet, self._admission)

    async def dispatch(
        self, backend: EngineBackend[Any], affinity: GroupAffinity, *, is_new: bool = True
    ) -> None:
        """Serve the backend's prompt. Cancelling frees its blocks on every worker.

        `is_new` marks a request's first prompt. Only that is recorded, or refused by a full queue.
        """
        request, stored = backend.request, {}
        record = RECORD.get() if is_new else RequestRecord()
        if is_new:
            record.prompt_tokens = len(request.prompt)
            self.metrics.recent.append(record)
        if self.store and not request.is_scored:
            workers = [*self.fleet.ready["prefill"], *self.fleet.ready["decode"]]
            stored = await self.store.lookup(request.context, workers)
        await self._serve(backend, record, affinity, set(), stored, is_new=is_new)

    async def _serve(
        self,
        backend: EngineBackend[Any],
        record: RequestRecord,
        affinity: GroupAffinity,
        failed: set[RemoteWorker],
        stored: Mapping[KeySpace, int],
        is_new: bool = False,
    ) -> None:
        """Make attempts until one gives output. If that one then fails, serve what is left."""
        request, pauses = backend.request, iter(BACKOFF)
        while True:
            vacant = await self._admission.enter(
                request.max_length, affinity, is_new=is_new and not failed, is_retry=bool(failed)
            )
            workers = [worker for worker in vacant if worker not in failed] or vacant
            pick = self._balancers["decode"].pick(workers, request.chains, len(request), stored)
            attempt = Attempt(pick, record, self.metrics, affinity, failed, stored)
            record.on_decode_chosen((worker := pick.worker).address)
            try:
                with Reservation(worker, len(request)), affinity.calling(worker):
                    return await self._call(backend, attempt)
            except PrefillFailedError as prefill:
                self._record_failure(attempt, prefill.worker, prefill.error)
            except InvalidRequestError:
                raise
            except KVTransferError as error:
                if (rest := backend.remainder() if attempt.has_output else [backend]) == []:
                    return None
                pause = 0 if attempt.has_output else next(pauses, None)
                if rest is None or pause is None:
                    raise type(error)(f"decode worker {worker.address}: {error}") from None
                self._record_failure(attempt, worker, error)
                if attempt.has_output:
                    break
                await asyncio.sleep(pause)
        try:
            async with asyncio.TaskGroup() as samples:
                for each in rest:
                    samples.create_task(self._serve(each, record, affinity, {worker}, {}))
        except* KVTransferError as errors:
            raise errors.exceptions[0] from None

    async def _call(self, backend: EngineBackend[Any], attempt: Attempt) -> None:
        """Send both legs. If no prefill worker takes the prompt, decode computes it."""
        request, offer, refusal = backend.request, None, None
        async with attempt.prefill_leg as leg:
            for worker, cached, *_ in self._prefill_picks(backend, attempt):
                attempt.record.on_prefill_called(worker.address)
                chain, uncached = request.chains[worker.space], request.uncached(cached)
                load = leg.enter_context(worker.prefilling(chain, uncached))
                try:
                    offer = await backend.prefill(attempt, load, cached)
                    break
                except WorkerRefusedError as error:
                    refusal = worker, KVTransferError(error.message)
                    break
                except KVTransferError as error:
                    await leg.aclose()
                    self._record_failure(attempt, worker, error)
            await backend.decode(attempt, offer)
        if refusal:  # Decode has served the same request, so the request was not at fault.
            self._record_failure(attempt, *refusal)

    def _prefill_picks(
        self, backend: EngineBackend[Any], attempt: Attempt
    ) -> Iterator[Pick[RemoteWorker]]:
        """Choose the prefill workers to try, each only once the one before has failed."""
        request, balancer = backend.request, self._balancers["prefill"]
        is_short = request.uncached(attempt.decode.cached) < self.settings.min_remote_tokens
        if is_short or not backend.can_split(attempt):
            return
        for _ in range(PREFILL_TRIES):
            group = attempt.affinity.among(self.fleet.ready["prefill"])
            if vacant := [w for w in group if w.has_room(len(request)) and w not in attempt.failed]:
                yield balancer.pick(vacant, request.chains, len(request), attempt.stored)

    def _record_failure(
        self, attempt: Attempt, worker: RemoteWorker, error: KVTransferError
    ) -> None:
        log.warning("leaving %s worker %s: %s", worker.role, worker.address, error)
        self.metrics.failovers.labels(worker.role, error.reason).inc()
        attempt.record.failovers += 1
        attempt.failed.add(worker)
