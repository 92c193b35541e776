"""The memory tier's books under random use, against what must always hold."""

import random
from itertools import pairwise

import pytest

from kvtransfer.store.memory import MemoryTier


@pytest.mark.parametrize("seed", range(20))
def test_no_slot_is_shared_no_suffix_stranded_and_all_comes_free(seed):
    rng, memory, claims, holder = random.Random(seed), MemoryTier(100), [], {}
    chains = [
        ([f"{size}:{path[:depth]}".encode() for depth in range(1, 5)], size)
        for size in (3, 7, 10)
        for path in ("aaaa", "aabb", "abab", "bbbb")
    ]
    for _ in range(400):
        keys, size = rng.choice(chains)
        if (action := rng.random()) < 0.45:
            slots, held = memory.claim(keys, size)
            assert [holder[slot] for slot in slots[:held]] == keys[:held]
            holder |= dict(zip(slots[held:], keys[held:], strict=False))
            claims.append((keys, slots, held))
        elif action < 0.5:
            memory.delete([rng.choice(keys)])
        elif claims:
            keys, slots, held = claims.pop(rng.randrange(len(claims)))
            if rng.random() < 0.8:
                memory.publish(keys, slots, held)
            memory.release(slots)
        live = {slot for _, slots, _ in claims for slot in slots} | {s for s in holder if s.listed}
        spans = sorted((slot.offset, slot.offset + slot.size) for slot in live)
        assert all(a[1] <= b[0] for a, b in pairwise([*spans, (100, 100)]))
        assert all(slot.offset % slot.size == 0 for slot in live)
        assert memory.stats.bytes == sum(slot.size for slot in live)
        listed = {holder[slot] for slot in live if slot.listed}
        assert all(key[:-1] in listed or key[:-1].endswith(b":") for key in listed)
    for _, slots, _ in claims:
        memory.release(slots)
    assert len(memory.claim([b"everything"], 100)[0]) == 1
