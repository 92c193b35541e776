"""Lends the adapter vLLM's blocks and its prefix cache."""

import secrets
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from vllm import SamplingParams
from vllm.v1.request import Request

from kvtransfer.adapter.base import Lookup, Tables
from kvtransfer.integrations.vllm.identity import PromptBuilder
from kvtransfer.keys import Prompt
from kvtransfer.plan.selection import ABSENT


class VllmBlocks:
    """vLLM's KV cache manager, as the adapter's `SchedulerBlocks`."""

    def __init__(self, config: Any, manager: Any, prompts: PromptBuilder) -> None:
        self._manager, self._pool, self._prompts = manager, manager.block_pool, prompts
        speculation = config.speculative_config
        self._drafted = speculation.num_speculative_tokens + 1 if speculation else 0
        """The most slots after a prompt that its last step needs."""
        self._hasher: object = None
        self._loras: dict[str, Any] = {}

    def on_request(self, request: Any) -> None:
        """Learn how vLLM hashes blocks, and the adapter that a name stands for."""
        self._hasher = request._block_hasher
        if lora := request.lora_request:
            self._loras[lora.lora_name] = lora

    def usage(self) -> tuple[int, int]:
        total = self._pool.num_gpu_blocks - 1  # One is the null block.
        return total - self._pool.get_num_free_blocks(), total

    def pin(self, tables: Tables) -> Callable[[], object]:
        blocks = [self._pool.blocks[each] for table in tables for each in table if each != ABSENT]
        self._pool.touch(blocks)
        # The tail is freed first, so that it is evicted before the prefix that it continues.
        return partial(self._pool.free_blocks, reversed(blocks))

    def table(self, request: Any, group: int, part: slice = slice(None)) -> list[int]:
        return _ids(self._manager.get_blocks(request.request_id).blocks[group][part])

    def reserve(self, request: Any) -> bool:
        """vLLM allocates chunk by chunk, but sends its ranks all that a new request has."""
        left = request.num_tokens - request.num_computed_tokens
        options = {"num_lookahead_tokens": self._drafted, "delay_cache_blocks": True}
        return self._manager.allocate_slots(request, left, **options) is not None

    def lookup(self, prompt: Prompt) -> Lookup:
        lora = self._loras.get(prompt.adapter)
        if not (prompt and self._hasher) or prompt.media or (prompt.adapter and not lora):
            return lambda: (None, ())
        fields = {"cache_salt": prompt.salt or None, "lora_request": lora}
        request = Request(
            "", list(prompt.tokens), SamplingParams(), None, block_hasher=self._hasher, **fields
        )

        def look_up() -> tuple[Prompt | None, Tables]:
            hit, tokens, *_ = self._manager.get_computed_blocks(request)
            named = self._prompts.build(request) if tokens else None
            return named and named.prefix(tokens), list(map(_ids, hit.blocks))

        return look_up

    def uncache(self, request: Any, loaded: int, blocks: Collection[int]) -> None:
        self._manager.cache_blocks(request, loaded)  # Now, or vLLM would cache them afterwards.
        self._manager.evict_blocks(set(blocks))

    def drop_cached(self, running: Sequence[Any]) -> None:
        # vLLM's own reset fails while a request runs or a lease is open.
        self._manager.evict_blocks(set(range(self._pool.num_gpu_blocks)))
        for request in running:
            request.cache_salt = secrets.token_hex(16)
            request.block_hashes.clear()
            request.update_block_hashes()


def _ids(blocks: Sequence[Any]) -> list[int]:
    return [ABSENT if block.is_null else block.block_id for block in blocks]
