"""Runs the adapter's policy for the embedded engine, on the thread of each call."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from kvtransfer import Offer, Prompt, Receipt
from kvtransfer.adapter.base import AdapterConfig
from kvtransfer.adapter.policy import Adapter, Load
from kvtransfer.adapter.status import Counters
from kvtransfer.client.values import EMBEDDED
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.errors import PullCancelledError, QuarantinedError
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer_services.daemon.pulls import count_pull
from kvtransfer_services.engine.engine import Engine, Job, Reserved
from kvtransfer_services.worker.call import Call
from kvtransfer_services.worker.settings import WorkerSettings


class StoreQuarantinedError(Exception):
    """A load from the store may still write to the job's blocks, so the call needs others."""


class WorkerAdapter(Adapter):
    """The embedded engine's adapter. Its methods wait, and any call's thread may use them."""

    connector: HostedConnector

    def __init__(
        self, settings: WorkerSettings, engine: Engine, connector: HostedConnector
    ) -> None:
        config = AdapterConfig(
            settings,
            settings.trust,
            settings.role,
            engine.limits.max_model_len,
            settings.max_requests,
            EMBEDDED,
            pull_timeout=settings.stall_timeout,
            store_gets=settings.max_requests,
            store_writers=1,
        )
        super().__init__(config, [engine.cache.layout], engine, connector, Counters())
        self.engine, self._timeout = engine, settings.stall_timeout

    def uses_store(self, call: Call) -> bool:
        """Whether the call may load from the store. Scores need logits, which no store holds."""
        return bool(self.store) and call.prompt_logprobs is None and not call.is_retry

    @contextmanager
    def loading(self, call: Call, job: Job, prompt: Prompt) -> Iterator[Load]:
        """Give a job its load. Leaving the block closes the job, once no pull can write to it."""
        load = Load(self, prompt, "recomputing the prompt", self.uses_store(call))
        try:
            call.watch(job)
            yield load
        finally:
            load.close()
            if load.pull:
                load.pull.add_done_callback(lambda _: job.close())
            else:
                job.close()

    def fill(self, call: Call, load: Load, reserved: Reserved, keep_converted: bool = True) -> int:
        """Pull all that the load finds into the reserved blocks. Returns how many tokens came."""
        filled = reserved.cached
        while True:
            if load.match(filled) is None and load.lookup:
                load.lookup.result()
                continue
            if not load.ticket:
                return filled - reserved.cached
            load.start(partial(self.connector.pull, blocks=reserved.blocks))
            call.on_end(load.cancel)
            match result := load.finish():
                case Receipt():
                    count_pull(self.counters, result)
                    if load.converted and not keep_converted:
                        load.converted = False  # The engine will compute those tokens again.
                    else:
                        filled += result.tokens
                case QuarantinedError() if load.stored:
                    raise StoreQuarantinedError from result
                case QuarantinedError() | PullCancelledError():
                    raise result

    def offer(self, prompt: Prompt, reserved: Reserved, **options: Any) -> Offer:
        """Offer a job's blocks, which then outlive the job. The options are `Connector.offer`'s."""
        offer = self.connector.offer(prompt, reserved.blocks, **options)
        self.pin(offer, [reserved.blocks])
        return offer

    @contextmanager
    def offer_cached(self, prompt: Prompt, least: int) -> Iterator[Offer | None]:
        """Offer what the prefix cache has of a prompt, if that is at least so many tokens.

        Leaving the block revokes the offer.
        """
        offer = None
        with closing(self.engine.hold(prompt)) as job:
            if isinstance(held := job.wait(self._timeout), Reserved) and held.cached >= least:
                offer = self.offer(prompt.prefix(held.cached), held, timeout=self._timeout)
        try:
            yield offer
        finally:
            if offer:
                offer.revoke()

    def save(self, load: Load, prompt: Prompt, now: bool = False) -> None:
        """Write what the prefix cache has of a prompt to the store, in the background or `now`.

        A write that waits for its turn holds no blocks.
        """
        if not (self.store and self.should_store(load, len(prompt))):
            return
        if now:
            self._write(prompt, self.store.timeout)
        elif self.store.admits_write():
            self.store.write_behind(partial(self._write, prompt, self._timeout))

    def _write(self, prompt: Prompt, timeout: float) -> None:
        store = self.store
        if not (store and store.admits_write(queued=False)):
            return
        if (known := store.lookup(prompt)) is None or len(prompt) < known + ENTRY_TOKENS:
            return
        with store.counting_failures(), self.offer_cached(prompt, known + ENTRY_TOKENS) as offer:
            if offer:
                store.put(prompt.prefix(offer.ticket.tokens), offer.ticket, known, timeout)
