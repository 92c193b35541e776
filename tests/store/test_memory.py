"""The memory tier's books under random use, against what must always hold."""

import random
from concurrent.futures import Future
from itertools import pairwise

import pytest

from kvtransfer.layout.canonical import ROOT, Entry
from kvtransfer.store.memory import MemoryTier
from kvtransfer.store.tier import Shares


def chain(path, size, blocks):
    keys = [f"{size}:{path[:depth]}".encode() for depth in range(1, 5)]
    pairs = pairwise([ROOT, *keys])
    return [Entry(key, parent, size, blocks=range(blocks)) for parent, key in pairs]


@pytest.mark.parametrize("seed", range(20))
def test_no_slot_is_shared_no_entry_is_loaded_twice_at_once_and_all_comes_free(seed):
    rng, memory = random.Random(seed), MemoryTier(100, Shares(1, 0))
    sizes, paths = [(3, 1), (7, 1), (10, 2)], ("aaaa", "aabb", "abab", "bbbb")
    chains, held, loading = [chain(path, *size) for size in sizes for path in paths], [], []

    def load(slot):
        assert slot.entry.key not in [each.entry.key for each in loading if each not in deleted]
        loading.append(slot)
        return Future()

    deleted = set()
    for _ in range(600):
        entries, action = rng.choice(chains), rng.random()
        if action < 0.35:
            slots = memory.fetch(entries, load) if action < 0.2 else memory.reserve(entries)
            assert slots is None or [slot.entry for slot in slots] == entries
            held += [(slots, action >= 0.2)] if slots else []
        elif action < 0.4:
            memory.delete([rng.choice(entries)])
            deleted.update(slot for slot in loading if slot not in memory._slots.values())
        elif action < 0.7 and loading:
            memory.on_loaded(loading.pop(rng.randrange(len(loading))), rng.random() < 0.8)
        elif held:
            slots, is_put = held.pop(rng.randrange(len(held)))
            if is_put and rng.random() < 0.8:
                memory.publish(slots)
            memory.release(slots, passing=rng.random() < 0.3)
        live = {*(slot for slots, _ in held for slot in slots), *loading, *memory._slots.values()}
        spans = sorted((slot.offset, slot.offset + slot.entry.size) for slot in live)
        assert all(a[1] <= b[0] for a, b in pairwise([*spans, (100, 100)]))
        assert all(s.blocks.start * s.entry.size == s.offset * len(s.blocks) for s in live)
        assert memory.stats.bytes == sum(slot.entry.size for slot in live)
        unloaded = [slot.entry for slot in loading if slot not in deleted]
        assert not any(memory.has(unloaded))
    for slots, _ in held:
        memory.release(slots)
    for slot in loading:
        memory.on_loaded(slot, intact=True)
    assert memory.reserve([Entry(b"everything", size=100)])
