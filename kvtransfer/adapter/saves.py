"""When a request in a scheduler loop saves its KV to the store.

Plain KV is saved once the request has ended. A window or a state is gone by then, so it is saved
as a checkpoint, in the step that passes its token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kvtransfer.adapter.base import Request, SchedulerBlocks, Tables
from kvtransfer.adapter.blocks import BlockTracker
from kvtransfer.adapter.policy import Adapter, Load
from kvtransfer.adapter.ranks import GroupOffer, StateCopy
from kvtransfer.adapter.store import PUT_SECONDS, StoreCache, whole_entries
from kvtransfer.keys import Prompt


@dataclass(eq=False)
class RequestSaver:
    """Saves one request's prefixes. The scheduler's thread calls it."""

    adapter: Adapter
    blocks: SchedulerBlocks
    tracker: BlockTracker
    offer: Callable[[Prompt, Tables, Sequence[StateCopy]], GroupOffer]
    """Makes an offer that the next step fills."""
    request: Request
    load: Load
    hit: int = 0
    """The tokens in its prefix cache hit. An engine that goes back into those has only a part of
    each window there, so it takes no checkpoint."""
    _saved: int = 0
    """The token at which its last checkpoint was taken."""

    def next_stop(self, start: int, count: int) -> int:
        """Shorten a step, so that it ends at a checkpoint. A state exists only where one ends."""
        store, stops = self.adapter.store, self.tracker.states or self.adapter.config.keeps_tails
        if not (stops and store and not store.down):
            return count
        boundaries = self._boundaries(start, start + count)
        return boundaries[0] - start if boundaries else count

    def on_step(self, start: int, stop: int) -> None:
        """Save the checkpoints that the next step passes, as it computes tokens [start, stop)."""
        for boundary in self._boundaries(start, stop):
            if boundary == stop or not self.tracker.states:
                self._save_checkpoint(boundary)

    def on_finish(self, tokens: Sequence[int]) -> None:
        """Save the prompt and the answer, if every group still has all of their tokens."""
        load, store = self.load, self.adapter.store
        if not (store and load.prompt) or store.has_checkpoints:
            return
        if self.adapter.should_store(load, len(tokens)) and store.admits_write():
            prompt = replace(load.prompt, tokens=tokens[: whole_entries(len(tokens))])
            self._save(store, prompt, self.tracker.tables(self.request, len(prompt)), load.stored)

    def _boundaries(self, start: int, stop: int) -> list[int]:
        """Return the tokens after `start`, up to `stop`, at which the request takes a checkpoint.

        One is where its prompt parts from those in the store, so that others with the same system
        prompt can resume there. The other is near its prompt's end, for its next turn.
        """
        adapter, load = self.adapter, self.load
        if not (adapter.store and adapter.store.has_checkpoints):
            return []
        first = max(start, self.hit, self._saved)
        last = whole_entries(self.request.num_prompt_tokens - max(adapter.config.backoff, 1))
        wanted = sorted({min(load.shared, last), last})
        return [at for at in wanted if first < at <= stop and adapter.should_store(load, at)]

    def _save_checkpoint(self, boundary: int) -> None:
        """Save a prefix that the next step completes.

        The step after it writes over the request's state, so the ranks copy that to spare blocks.
        """
        load, store, groups = self.load, self.adapter.store, self.tracker.states
        if not (store and load.prompt and store.admits_write()):
            return
        tables, copies = list(self.tracker.tables(self.request, boundary)), []
        spares = self.blocks.spare(len(groups)) if groups else []
        if spares is None or not self.tracker.is_whole(boundary, tables):
            self.adapter.counters.add("store_events", "dropped_write")
            return
        for group, spare in zip(groups, spares, strict=True):
            copies.append(StateCopy(group, tables[group][0], spare))
            tables[group] = [spare]
        known, self._saved = max(load.stored, self._saved), boundary
        self._save(store, load.prompt.prefix(boundary), tables, known, copies)

    def _save(
        self,
        store: StoreCache,
        prompt: Prompt,
        tables: Tables,
        known: int,
        copies: Sequence[StateCopy] = (),
    ) -> None:
        """Offer a prompt, and have the store pull it once the ranks serve it."""
        offer = self.offer(prompt, tables, copies)

        def put() -> None:
            try:
                if offer.opened.result():
                    store.put(prompt, offer.ticket, known, PUT_SECONDS)
            finally:
                offer.revoke()

        store.write_behind(put)
