"""Lends the adapter vLLM's blocks and its prefix cache."""

import secrets
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from vllm import SamplingParams
from vllm.v1.request import Request, RequestStatus

from kvtransfer.adapter.base import Lookup, Tables
from kvtransfer.integrations.vllm.identity import PromptBuilder
from kvtransfer.keys import Prompt
from kvtransfer.plan.selection import ABSENT

_STATE_BLOCKS = 3
"""The further blocks that a prefill may need in a state group: one for its offer, and one for each
step in flight."""


class VllmBlocks:
    """vLLM's KV cache manager, as the adapter's `SchedulerBlocks`."""

    def __init__(
        self, config: Any, manager: Any, prompts: PromptBuilder, states: Collection[int]
    ) -> None:
        self._manager, self._pool, self._prompts = manager, manager.block_pool, prompts
        self._groups, self._states = manager.coordinator.single_type_managers, states
        self.uncached = set(range(len(self._groups)))
        """The groups that the prefix cache leaves out: rings, and windows that vLLM replays."""
        self.uncached -= set(manager.kv_cache_config.prefix_cacheable_group_ids)
        self.keeps_tails = any(hasattr(group, "tail_tokens") for group in self._groups)
        speculation = config.speculative_config
        self._drafted = speculation.num_speculative_tokens + 1 if speculation else 0
        """The most slots after a prompt that its last step needs."""
        self._room, self._prefills = _STATE_BLOCKS * len(states), list[Any]()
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

    def state(self, request: Any, group: int, tokens: int) -> int:
        """A ring has one block. A recurrent layer's table goes by position, as attention's does."""
        at = 0 if group in self.uncached else (tokens - 1) // self._groups[group].block_size
        return self.table(request, group, slice(at, at + 1))[0]

    def reserve(self, request: Any) -> bool:
        """vLLM allocates chunk by chunk, but sends its ranks all that a new request has.

        A state's later blocks cannot be allocated yet, so admission is told to leave them free.
        """
        self.update_headroom()
        name, tokens, manager = request.request_id, request.num_tokens, self._manager
        slots = min(tokens + self._drafted, manager.max_model_len)
        growing = [each for number, each in enumerate(self._groups) if number not in self._states]
        needs = (each.get_num_blocks_to_allocate(name, slots, (), 0, 0, tokens) for each in growing)
        if sum(needs) + self._room + manager.watermark_blocks > self._pool.get_num_free_blocks():
            return False
        for group in growing:
            group.allocate_new_blocks(name, slots, tokens)
        self._prefills.append(request)
        manager.watermark_blocks += self._room
        return True

    def update_headroom(self) -> None:
        """Give back the room of the reserved prefills that have ended, or lost their blocks."""
        running = (each for each in self._prefills if each.status == RequestStatus.RUNNING)
        left = [each for each in running if each.num_computed_tokens < each.num_prompt_tokens]
        self._manager.watermark_blocks -= self._room * (len(self._prefills) - len(left))
        self._prefills = left

    def spare(self, count: int) -> list[int] | None:
        if count > self._pool.get_num_free_blocks():
            return None
        blocks = self._pool.get_new_blocks(count)
        self._pool.free_blocks(blocks)
        return _ids(blocks)

    def stop_early(self, request: Any, tokens: int) -> bool:
        """Drop a new request's last tokens, and all of its answer. Return False if it cannot be."""
        kept, asked = request.num_prompt_tokens - tokens, request.sampling_params
        media = (each.mm_position.offset + each.mm_position.length for each in request.mm_features)
        is_scored = asked.prompt_logprobs is not None or asked.prompt_logprob_token_ids is not None
        # Linear attention takes a lone token for a decode, and goes on from a stale state.
        if is_scored or kept < 2 or max(media, default=0) > kept:
            return False
        del request.prompt_token_ids[kept:], request._all_token_ids[kept:]
        request.num_prompt_tokens, request.max_tokens = kept, 1
        hashed = max(kept - getattr(self._pool, "num_hash_lookahead_tokens", 0), 0)
        del request.block_hashes[hashed // self._pool.hash_block_size :]
        return True

    def lookup(self, prompt: Prompt) -> Lookup:
        lora = self._loras.get(prompt.adapter)
        is_named = prompt and self._hasher and not prompt.media and (lora or not prompt.adapter)
        if self.uncached or not is_named:
            return lambda: (None, ())
        fields = {"cache_salt": prompt.salt or None, "lora_request": lora}
        request = Request(
            "", list(prompt.tokens), SamplingParams(), None, block_hasher=self._hasher, **fields
        )

        def look_up() -> tuple[Prompt | None, Tables]:
            hit, tokens, *_ = self._manager.get_computed_blocks(request)
            tables = [t[-1:] if n in self._states else t for n, t in enumerate(hit.blocks)]
            # vLLM caches a state before it is written, and its request may write on in place.
            in_use = any(block.ref_cnt for group in self._states for block in tables[group])
            named = self._prompts.build(request) if tokens and not in_use else None
            return named and named.prefix(tokens), list(map(_ids, tables))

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
