"""Keeps KV in vLLM's prefix cache from passing for what it is not."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any


def drop_cached(manager: Any, running: Iterable[Any]) -> None:
    """Empty the prefix cache, and keep what the running requests add from any other request.

    vLLM's own reset fails while a request runs or a lease is open.
    """
    manager.evict_blocks(set(range(manager.block_pool.num_gpu_blocks)))
    for request in running:
        request.cache_salt = secrets.token_hex(16)
        request.block_hashes.clear()
        request.update_block_hashes()


class ConvertedBlocks:
    """The blocks whose KV came in another dtype, or was computed from such KV.

    Requests here may use them, but they are never offered or stored. `sizes` gives the tokens in a
    block of each of vLLM's groups.
    """

    def __init__(self, manager: Any, sizes: Mapping[int, int]) -> None:
        self._manager, self._sizes, self._blocks = manager, sizes, set[int]()

    def among_hits(self, request_id: str, tokens: int) -> bool:
        """Whether any holds the first `tokens` of a request, which it found in the cache."""
        if not self._blocks:
            return False
        rows = self._manager.get_blocks(request_id).blocks
        # A hit that ends inside a block is a copy, of a block that the table does not show.
        return any(
            tokens % size or any(b.block_id in self._blocks for b in rows[group][: tokens // size])
            for group, size in self._sizes.items()
        )

    def mark(self, request_id: str, start: int, converted: bool) -> None:
        """The request's blocks from token `start` on are being written."""
        if converted or self._blocks:
            rows = self._manager.get_blocks(request_id).blocks
            change = self._blocks.update if converted else self._blocks.difference_update
            for group, size in self._sizes.items():
                change(b.block_id for b in rows[group][start // size :] if not b.is_null)
