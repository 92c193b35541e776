"""Translates vLLM's cache events into our keys, so that a router can route by them.

vLLM names a block by a hash of its own, but an event also has the block's tokens and its parent.
That is enough to chain our key onto the parent's.
"""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from kvtransfer.client import WorkerInfo
from kvtransfer.keys import Prompt, block_keys, root_key

_HASHES_PER_BLOCK = 4
"""The most hashes kept for each block, should vLLM announce more often than it removes."""
_DELAY = 0.02
"""Seconds for which events wait, so that the replies of their step go out first."""

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Block:
    keys: list[bytes]
    """Several, where a block of vLLM's spans ranks or is larger than another group's."""
    copies: int = 1
    """Requests that compute or load one prefix side by side each cache a copy."""


class EventTranslator:
    """Turns events into calls of `listener(key, stored)`, as keys enter and leave. Pure."""

    def __init__(self, info: WorkerInfo, listener: Callable[[bytes, bool], object]) -> None:
        self._info, self._listener, self._size = info, listener, info.block_size
        self._blocks = OrderedDict[tuple[int | None, Hashable], _Block]()
        self._holders: dict[bytes, int] = {}

    def translate(self, events: Iterable[Any]) -> None:
        for event in events:
            match type(event).__name__:
                case "BlockStored":
                    self._store(event)
                case "BlockRemoved":
                    for name in event.block_hashes:
                        self._remove((event.group_idx, name))
                case "AllBlocksCleared":
                    self._clear()
                case "WorkerInfo":  # Ours: the model has changed, and with it every key.
                    self._clear()
                    self._info = event

    def _clear(self) -> None:
        for name in list(self._blocks):
            self._forget(name)

    def _store(self, event: Any) -> None:
        """Add the event's keys, up to any image. A router cannot know the keys from there on."""
        size, names = event.block_size, event.block_hashes
        # A sliding window skips blocks, and then nothing says which tokens are whose.
        if not names or size % self._size or len(event.token_ids) != size * len(names):
            return
        first = 1 if event.lora_name else 0
        extras = [each[first:] if each else () for each in event.extra_keys or [None] * len(names)]
        if event.parent_block_hash is None:
            salt = ""
            if extras[0] and isinstance(extras[0][-1], str):
                *extras[0], salt = extras[0]
            layout = self._info.layout
            context = Prompt((), salt=salt, adapter=event.lora_name or "")
            parent = root_key(layout.model, layout.planes[0].dtype, context)
        elif known := self._blocks.get((event.group_idx, event.parent_block_hash)):
            parent = known.keys[-1]
        else:
            return
        keys, each = block_keys(parent, event.token_ids, self._size), size // self._size
        for at, (name, media) in enumerate(zip(names, extras, strict=False)):
            if media:
                return
            self._add((event.group_idx, name), keys[at * each : (at + 1) * each])

    def _add(self, name: tuple[int | None, Hashable], keys: list[bytes]) -> None:
        if block := self._blocks.get(name):
            block.copies += 1
            return
        self._blocks[name] = _Block(keys)
        for key in keys:
            self._holders[key] = self._holders.get(key, 0) + 1
            self._listener(key, True)
        if len(self._blocks) > _HASHES_PER_BLOCK * self._info.blocks_total:
            self._forget(next(iter(self._blocks)))

    def _remove(self, name: tuple[int | None, Hashable]) -> None:
        if block := self._blocks.get(name):
            block.copies -= 1
            if not block.copies:
                self._forget(name)

    def _forget(self, name: tuple[int | None, Hashable]) -> None:
        for key in self._blocks.pop(name).keys:
            if others := self._holders.pop(key) - 1:
                self._holders[key] = others
            else:
                self._listener(key, False)


class EventThread:
    """Runs a translator off the scheduler's thread.

    A long prompt stores and evicts hundreds of blocks. Translating those takes milliseconds, which
    the scheduler would add to the step that ends the prompt.
    """

    def __init__(self, translator: EventTranslator) -> None:
        self._translator, self._batches = translator, SimpleQueue[list[Any] | None]()
        threading.Thread(target=self._run, name="kvtransfer-events", daemon=True).start()

    def put(self, events: list[Any]) -> None:
        if events:
            self._batches.put(events)

    def close(self) -> None:
        self._batches.put(None)

    def _run(self) -> None:
        idle = True
        while events := self._batches.get():
            if idle:
                time.sleep(_DELAY)
            try:
                self._translator.translate(events)
            except Exception:  # Only a router's choices depend on it.
                log.exception("could not read vLLM's cache events")
            idle = self._batches.empty()


class EventTap:
    """Reads a block pool's events, and leaves them for vLLM to publish or not, as it was told.

    Once a step, vLLM takes the pool's list of events and gives it a new one. So the list that the
    pool had at our last look holds all that has happened since.
    """

    def __init__(self, pool: Any) -> None:
        pool.enable_kv_cache_events = True
        self._pool, self._batch = pool, pool.kv_event_queue

    def take(self) -> list[Any]:
        batch, self._batch = self._batch, self._pool.kv_event_queue
        return [] if batch is self._batch else list(batch)
