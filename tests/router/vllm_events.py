"""vLLM's cache events, and the part of its block pool that records them."""

from dataclasses import dataclass


@dataclass
class BlockStored:
    block_hashes: list
    parent_block_hash: object
    token_ids: list
    block_size: int = 16
    lora_name: str | None = None
    extra_keys: list | None = None
    group_idx: int = 0


@dataclass
class BlockRemoved:
    block_hashes: list
    group_idx: int = 0


class AllBlocksCleared:
    pass


class Pool:
    def __init__(self):
        self.enable_kv_cache_events, self.kv_event_queue = False, []

    def take_events(self):
        events, self.kv_event_queue = self.kv_event_queue, []
        return events
