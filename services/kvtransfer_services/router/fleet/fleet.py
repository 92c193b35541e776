"""The workers that a router knows, and the state of each."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from statistics import fmean
from typing import Self

from kvtransfer import AsyncWorkerClient, ConfigError, KVTransferError, PeerUnavailableError
from kvtransfer.client.values import SGLANG
from kvtransfer.model.fingerprint import Fingerprint, Side, difference, fields_of
from kvtransfer_services.router.fleet.compatibility import incompatibilities
from kvtransfer_services.router.fleet.discovery import Target
from kvtransfer_services.router.fleet.worker import RemoteWorker, Reservation

log = logging.getLogger(__name__)

ROLES = ("prefill", "decode")
REDIAL_INTERVAL = 0.25
LOOKUP_INTERVAL = 2.0
DESCRIBE_TIMEOUT = 2.0

Listing = tuple[str, Target]
"""A role, and an address or a name."""
Dial = Callable[[Target], AsyncWorkerClient]
ReadMetrics = Callable[[RemoteWorker], Awaitable[str | None]]
"""Returns the /metrics of an engine's server, or None if it does not answer."""
ByRole = dict[str, list[RemoteWorker]]


class Fleet:
    """Finds and watches its workers while it is entered."""

    def __init__(
        self,
        listings: Sequence[Listing],
        config: Mapping[str, object],
        dial: Dial,
        read_metrics: ReadMetrics | None = None,
    ) -> None:
        self._dial, self._read_metrics = dial, read_metrics
        self._model = Side("in the router", str(Fingerprint.of(config, "")), fields_of(config))
        self._found: dict[Listing, list[Target]] = {listing: [] for listing in listings}
        self._workers: dict[Listing, RemoteWorker] = {}
        self._watches: dict[RemoteWorker, asyncio.Task[None]] = {}
        self._lookups: dict[Listing, asyncio.Task[None]] = {}
        self._engines: dict[Target, list[Target]] = {}
        """The data-parallel engines behind an address, which take its place."""
        self._removed = set[Target]()
        """The workers that an operator has removed, and that a listing still stands for."""
        self._outdated = asyncio.Event()
        self._was_complete = False
        self._max_model_len = 0
        self.unresolved: dict[Listing, str] = {}
        """The names that stand for no worker, and why."""
        self.ready = _by_role([])
        self.groups: dict[str, ByRole] = {}
        """The fit workers by fingerprint. KV, and an answer that has begun, stay in one group."""
        self.changed = asyncio.Event()
        """Set whenever a request that waits for a decode worker should look again."""
        self.no_decode_since: float | None = time.monotonic()
        """Since when no decode worker has been ready."""

    async def __aenter__(self) -> Self:
        for listing in self._found:
            self._find(*listing)
        await self._reconcile()
        self._reconciling = asyncio.create_task(self._keep_reconciling())
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in (self._reconciling, *self._lookups.values(), *self._watches.values()):
            task.cancel()
        await asyncio.gather(*(worker.client.close() for worker in self.workers))

    @property
    def listed(self) -> list[Target]:
        return [target for _, target in self._found]

    @property
    def workers(self) -> list[RemoteWorker]:
        return list(self._workers.values())

    @property
    def roles(self) -> list[str]:
        """The roles of the workers, and of the names that stand for none."""
        return sorted({w.role for w in self.workers} | {role for role, _ in self.unresolved})

    @property
    def is_ready(self) -> bool:
        """Whether to take traffic. At first every role needs a worker, and later only decode."""
        return self._was_complete and bool(self.ready["decode"])

    @property
    def max_model_len(self) -> int:
        """The most tokens that every ready decode worker takes, so that any can take over."""
        if not self.ready["decode"]:
            raise PeerUnavailableError("no decode worker is ready")
        return self._max_model_len

    async def refresh(self, worker: RemoteWorker) -> None:
        """Fetch a worker's counters, without waiting long for a frozen worker."""
        # One that is no longer listed may be closed at any moment, and must not be kept from it.
        if worker.info and not worker.watch_error and worker.is_listed:
            with suppress(TimeoutError, KVTransferError):
                async with asyncio.timeout(DESCRIBE_TIMEOUT):
                    with Reservation(worker, requests=0):
                        worker.info = await worker.client.describe()

    # What an operator can do. Each returns the workers that it has changed.

    async def add(self, role: str, target: Target) -> list[Target]:
        """List a target, or take back the workers that it stands for."""
        if other := next((w for w in self._named(target) if w.role != role and w.is_listed), None):
            raise ConfigError(f"{other.address} is a {other.role} worker; change its role")
        behind = {each for _, each in self._listed(target, removed=True)}
        self._removed -= behind
        for worker in self._named(target):
            worker.is_drained = False
        if not behind and (role, target) not in self._found:
            self._found[role, target] = []
            self._find(role, target)
        await self._reconcile()
        for worker in self._named(target):
            worker.take_role(role)
        self._update_states()
        log.info("an operator has added %s worker %s", role, target)
        return [worker.target for worker in self._named(target)] or [target]

    def drain(self, target: Target) -> list[Target]:
        for worker in (workers := self._named(target)):
            worker.is_drained = True
        self._update_states()
        return [worker.target for worker in workers]

    async def remove(self, target: Target) -> list[Target]:
        changed = self.drain(target)
        for listing in [listing for listing in self._found if str(listing[1]) == str(target)]:
            changed = changed or [target]
            if lookup := self._lookups.pop(listing, None):
                lookup.cancel()
            self.unresolved.pop(listing, None)
            del self._found[listing]
        self._removed.update(changed)
        await self._reconcile()
        return changed

    def change_role(self, target: Target, role: str) -> list[Target]:
        workers = self._named(target)
        for worker in workers:
            if worker.role != role and not (worker.info and worker.info.role == "both"):
                raise ConfigError(
                    f"{worker.address} has not said that it takes both roles, as vLLM does with "
                    '"kv_role": "kv_both"'
                )
        for worker in workers:
            log.info("an operator has made %s a %s worker", worker.address, role)
            worker.take_role(role)
            worker.state = "unknown"  # So that it starts level with the others.
        self._update_states()
        return [worker.target for worker in workers]

    def _named(self, target: Target) -> list[RemoteWorker]:
        """Return the workers that have this address, or are listed under it."""
        listed = set(self._listed(target))
        return [w for key, w in self._workers.items() if key in listed or w.address == str(target)]

    def _listed(self, only: Target | None = None, removed: bool = False) -> list[Listing]:
        """Return each worker that the listings stand for, or each that `only` names.

        An engine has its own address, that of its server, and the name under which that is listed.
        """
        return [
            (role, engine)
            for (role, name), found in self._found.items()
            for server in found
            for engine in self._engines.get(server) or [server]
            if removed or engine not in self._removed
            if only is None or str(only) in map(str, (name, server, engine))
        ]

    # Finding and watching.

    def _find(self, role: str, target: Target) -> None:
        if target.is_name:
            self.unresolved[role, target] = "it is being looked up"
            self._lookups[role, target] = asyncio.create_task(self._keep_looking_up(role, target))
        else:
            self._found[role, target] = [target]

    async def _keep_reconciling(self) -> None:
        """Follow newly found engines, and let go of removed workers once they are idle."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOKUP_INTERVAL):
                    await self._outdated.wait()
            if self._outdated.is_set() or not all(worker.is_listed for worker in self.workers):
                self._outdated.clear()
                await self._reconcile()

    async def _find_engines(self, worker: RemoteWorker) -> bool | None:
        """Learn the engines behind a worker's URL, and return whether the worker is one of them.

        None means that the server did not say.
        """
        servers = (server for found in self._found.values() for server in found)
        server = next((each for each in servers if each.address == worker.target.address), None)
        if not (server and self._read_metrics):
            return True
        if (text := await self._read_metrics(worker)) is None:
            return None
        if (engines := server.engines(text)) != self._engines.get(server, []):
            self._engines[server] = engines
            self._outdated.set()
        return worker.target in (engines or [server])

    async def _keep_finding_engines(self, worker: RemoteWorker) -> None:
        await asyncio.sleep(LOOKUP_INTERVAL)
        while await self._find_engines(worker) is None:
            await asyncio.sleep(LOOKUP_INTERVAL)

    async def _keep_looking_up(self, role: str, name: Target) -> None:
        while True:
            try:
                await self._look_up(role, name)
                await self._reconcile()
            except Exception:  # Without this task, no new worker would ever be found.
                log.exception("could not look for %s workers at %s", role, name)
            await asyncio.sleep(LOOKUP_INTERVAL)

    async def _look_up(self, role: str, name: Target) -> None:
        listing = role, name
        try:
            self._found[listing] = await name.resolve()
            self.unresolved.pop(listing, None)
        except OSError as error:
            # An outage of the name server must not take workers that still answer.
            alive = {worker.target.address for worker in self.workers if not worker.watch_error}
            kept = self._found[listing] = [at for at in self._found[listing] if at.address in alive]
            reason = f"the name does not resolve: {error}"
            if not kept and reason != self.unresolved.get(listing):
                log.info("waiting for %s workers at %s: %s", role, name, reason)
                self.unresolved[listing] = reason

    async def _reconcile(self) -> None:
        """Watch each listed address, and let go of the others once their requests have ended."""
        servers, listed = {at for found in self._found.values() for at in found}, self._listed()
        self._engines = {
            server: each for server, each in self._engines.items() if server in servers
        }
        self._removed &= {engine for _, engine in self._listed(removed=True)}
        unlisted = self._workers.keys() - listed
        for listing, worker in self._workers.items():
            worker.is_listed = listing not in unlisted
        for role, target in listed:
            if (role, target) not in self._workers:
                worker = RemoteWorker(target, role, self._dial(target), on_room=self.changed.set)
                self._workers[role, target] = worker
                self._watches[worker] = asyncio.create_task(self._watch(worker))
        gone = [self._workers.pop(each) for each in unlisted if not self._workers[each].open_calls]
        self._update_states()
        for worker in gone:
            worker.set_state("gone")
            self._watches.pop(worker).cancel()
        await asyncio.gather(*(worker.client.close() for worker in gone))

    async def _watch(self, worker: RemoteWorker) -> None:
        """Read a worker's reports for ever, and reconnect whenever they stop."""
        while True:
            why = "it ended its reports"
            try:
                if (is_engine := await self._find_engines(worker)) is False:
                    await asyncio.sleep(REDIAL_INTERVAL)
                    continue
                async with aclosing(worker.client.watch()) as reports, AsyncExitStack() as stack:
                    if is_engine is None:
                        asking = asyncio.create_task(self._keep_finding_engines(worker))
                        stack.callback(asking.cancel)
                    async for report in reports:
                        if worker.on_report(report):
                            self._update_states()
            except KVTransferError as error:
                why = str(error)
            except Exception as error:  # Unwatched, it would look ready for ever.
                why = f"its report could not be read: {error!r}"
            if why != worker.watch_error:
                worker.watch_error = why
                self._update_states()
            await asyncio.sleep(REDIAL_INTERVAL)

    def _update_states(self) -> None:
        """Derive every worker's state from what is known of them all."""
        # A newcomer must not look as if it had been spared all the work so far.
        level = fmean([worker.computed for worker in self.ready["prefill"]] or [0])
        live = {}
        for worker in self.workers:
            if worker.state != "ready" and worker.role == "prefill":
                worker.computed = level
            if worker.watch_error:
                worker.set_state("unreachable", worker.watch_error)
            elif worker.spec is None:
                continue
            elif worker.draining:
                worker.set_state("draining", "it was told to stop")
            elif worker.is_drained:
                worker.set_state("draining", "an operator has drained it")
            elif not worker.is_listed:
                worker.set_state("draining", "its name no longer resolves to it")
            elif worker.engine == SGLANG and worker.info and worker.info.role == "both":
                worker.set_state("incompatible", "it was started without --disaggregation-mode")
            else:
                live[worker] = worker.role, worker.spec
        fit: dict[str, RemoteWorker] = {}
        reasons = incompatibilities(self._model, list(live.values()))
        for worker, reason in zip(live, reasons, strict=True):
            assert worker.info
            if reason:
                worker.set_state("incompatible", reason)
            elif (twin := fit.setdefault(worker.info.incarnation, worker)) is not worker:
                worker.set_state("duplicate", f"it is another address of {twin.address}")
        self._update_ready(list(fit.values()))

    def _update_ready(self, fit: list[RemoteWorker]) -> None:
        """Group the workers that are fit to serve, and publish those that are ready."""
        models, roles = dict.fromkeys(w.model for w in fit), {w.role for w in fit}
        self.groups = {model: _by_role([w for w in fit if w.model == model]) for model in models}
        prefills, decodes = _by_role(fit).values()
        for worker in fit:
            group = self.groups[worker.model]
            # With no decode worker at all, it is not prefill that is out of step.
            if decodes and not group["decode"]:
                worker.set_state("waiting", _why_unpaired(worker, decodes[0]))
            elif worker.needs_prefill and not group["prefill"]:
                why = _why_unpaired(worker, prefills[0]) if prefills else "none is ready"
                worker.set_state("waiting", f"it cannot serve without a prefill worker, and {why}")
            else:
                worker.set_state("ready")
        self.ready = _by_role([worker for worker in fit if worker.state == "ready"])
        self._was_complete = self._was_complete or roles.issuperset(self.roles)
        limits = [worker.info.max_model_len for worker in self.ready["decode"] if worker.info]
        self._max_model_len = min(limits, default=0)
        self.no_decode_since = None if limits else self.no_decode_since or time.monotonic()
        self.changed.set()


def _by_role(workers: list[RemoteWorker]) -> ByRole:
    return {role: [worker for worker in workers if worker.role == role] for role in ROLES}


def _why_unpaired(worker: RemoteWorker, other: RemoteWorker) -> str:
    assert worker.info and other.info
    here = Side("here", worker.model, worker.info.layout.config)
    differs = difference(here, Side("there", other.model, other.info.layout.config))
    return f"no {other.role} worker has its model; compared with {other.address}, {differs}"
