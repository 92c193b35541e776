"""The store as SGLang's external cache, which SGLang calls a linker.

SGLang names a linker's pages by its own hashes. Entries go by tokens, so that vLLM finds them too,
and scheduler.py says beforehand which request or which node of the radix tree is meant.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import chain
from typing import Any

import torch
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import (
    LayerWiseLoadCounter,
    UnifiedCacheLinker,
)

from kvtransfer.adapter.policy import Load
from kvtransfer.adapter.store import whole_entries
from kvtransfer.connector import Offer, Receipt
from kvtransfer.errors import ConfigError
from kvtransfer.integrations.sglang import plugin
from kvtransfer.integrations.sglang.identity import stored_prompt
from kvtransfer.plan.selection import ABSENT

_Hit = tuple[Load, int]
"""A load that has the store's answer, and how many of its tokens were cached before."""


class StoreLinker(UnifiedCacheLinker):
    """Loads a request's stored prefix while it queues, and stores what enters the radix tree."""

    load_mode, supported_load_modes, prefetch_async_lookup = "prefetch", ("prefetch",), True

    def __init__(self, server_args: object, params: Any, *, extra_config: Any, **_: object) -> None:
        plugin.check_hooked()
        if extra_config:
            raise ConfigError("give the options as KVTRANSFER_<NAME>, and no linker_extra_config")
        self.layer_done_counter, self.pools = LayerWiseLoadCounter(0), dict[object, object]()
        self._page, self._writes = params.page_size, deque[Offer | None]()
        self._busy: dict[Future[Any], Load] = {}

    def _future(self, load: Load) -> Future[Any]:
        """Make a future that SGLang cannot cancel, since it frees the pages of one that is done."""
        future = Future[Any]()
        future.set_running_or_notify_cancel()
        self._busy[future] = load
        future.add_done_callback(self._busy.pop)
        return future

    # Loads.

    def submit_lookup(self, rid: str, transfers: object) -> Future[_Hit] | None:
        adapter = plugin.adapter()
        req = adapter.prefetching
        load = Load(adapter, stored_prompt(req, req.full_untruncated_fill_ids), "")
        if earlier := adapter.store_loads.get(req):
            earlier.close()
        adapter.store_loads[req], hit = load, (load, req.prefix_len)
        if load.match(req.prefix_len) == range(0):
            return None
        found = self._future(load)
        if load.lookup:
            load.lookup.add_done_callback(lambda _: found.set_result(hit))
        else:  # The store has answered already.
            found.set_result(hit)
        return found

    def select_prefetch_path(
        self, result: _Hit | list[int], num_pages: int, prefetch_size: object, reduce: Any
    ) -> tuple[int, Callable[[Sequence[Any]], Future[bool]] | None]:
        """Agree on the pages that every rank can load. Each rank pulls with a ticket of its own."""
        load, cached = result if isinstance(result, tuple) else (None, 0)
        tokens = load and load.match(cached)
        pages = torch.tensor([min(len(tokens or ()) // self._page, num_pages)], dtype=torch.int)
        reduce(pages, torch.distributed.ReduceOp.MIN)
        if load and pages:
            return int(pages), partial(self._pull, load)
        if load:
            load.close()
        return 0, None

    def _pull(self, load: Load, transfers: Sequence[Any]) -> Future[bool]:
        adapter, rows = plugin.adapter(), transfers[0].device_indices
        load.tokens = load.tokens[: len(rows)]
        table = [ABSENT] * (load.tokens.start // self._page) + self._pages(rows)
        with adapter.after_forward():  # It may still use pages that were freed a moment ago.
            load.start(partial(adapter.connector.pull, blocks=table))
        assert load.pull
        landed = self._future(load)
        load.pull.add_done_callback(lambda _: landed.set_result(isinstance(load.finish(), Receipt)))
        return landed

    def _pages(self, rows: torch.Tensor) -> list[int]:
        return list((rows[:: self._page] // self._page).tolist())

    # Writes.

    def offload(self, transfers: object, session_id: object = None) -> bool:
        """Store the path to a node in which an entry ends. SGLang keeps it locked until we say."""
        adapter = plugin.adapter()
        tree, node = adapter.scheduler.tree_cache, adapter.offloading
        [path] = tree.tree_core.collect_path_info([node])
        tokens = whole_entries(path[-1].path_end)
        if tokens <= path[-1].path_start or not adapter.weights.is_named:
            return False
        keys = [tree.tree_core.snapshot_buffer_backup(each.node_id, False).key for each in path]
        ids = [*chain.from_iterable(key.token_ids for key in keys)]
        if not (prompt := stored_prompt(keys[0], ids[:tokens])):
            return False
        table = self._pages(tree.path_device_indices(node))
        with adapter.after_forward():
            self._writes.append(adapter.save(prompt, [table]))
        return True

    def num_completed_offloads(self) -> int:
        pending = (n for n, offer in enumerate(self._writes) if offer and not offer.done())
        return next(pending, len(self._writes))

    def pop_completed_offload(self) -> bool:
        offer = self._writes.popleft()
        return bool(offer and offer.wait() == "released")

    def reset(self) -> None:
        while self._writes:
            if offer := self._writes.pop():
                offer.revoke()
        for load in (busy := self._busy.copy()).values():
            load.cancel()
        wait(busy)

    close = reset

    # SGLang's other mode, which loads layer by layer and cannot recompute, is never used.

    def lookup(self, rid: str, transfers: object) -> list[int]:
        raise ConfigError('leave "prefetch_async_lookup" out of the linker\'s config')

    def load(self, rid: str, transfers: object) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return False
