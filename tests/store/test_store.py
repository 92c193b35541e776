"""One suite for every tier. `make test-store` runs it on Valkey and on Mooncake Store."""

import asyncio
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kvtransfer import (
    AsyncStoreClient,
    KVLayout,
    Part,
    Prompt,
    Readers,
    Sharding,
    StoreClient,
    Ticket,
    errors,
)
from kvtransfer.store.pools import MAX_POOLS
from tests.cells import Truth, gqa, mla
from tests.ranks import write
from tests.store.stores import ENTRY_BYTES, LAYOUT, User, deployment, store, tokens
from tests.waiting import wait_until


@pytest.mark.parametrize(
    "parts", [gqa(heads=4, dtype="bfloat16"), mla(channels=72)], ids=["gqa", "mla"]
)
def test_tp_4_in_nhd_reads_back_into_tp_2_with_dcp_2_in_hnd(opened, lower, parts):
    whole, prompt, truth = KVLayout.from_parts("m", parts), tokens(600), Truth()
    writers = deployment(opened, parts, 600, Sharding(tp=4), block_size=16, order="nhd")
    with store(**lower.settings) as user, StoreClient(user.address, whole) as client:
        offers = [at.offer(prompt, rank.fill(truth, 600).tables) for rank, at in writers]
        assert client.put(prompt, Ticket.merge(offer.ticket for offer in offers)) == 512
        assert {offer.wait(10) for offer in offers} == {"released"}
        # Once, though each of the four ranks holds all of an MLA cache.
        assert user.tier("memory").bytes == 512 * sum(p.heads * p.channels * 2 for p in parts)

    readers = deployment(opened, parts, 600, Sharding(tp=2, dcp=2), block_size=64, order="hnd")
    with store(**lower.settings) as user, StoreClient(user.address, whole) as client:
        assert (client.lookup(prompt), user.tier("memory").entries) == (512, 0)
        ticket, together = client.get(prompt), Readers.new(2)
        for number, (rank, at) in enumerate(readers):
            at.pull(ticket, prompt[:512], rank.tables, readers=together, rank=number).result()
            rank.expect(truth, range(512), 512)
            assert rank.is_as_expected()
        assert (user.tier(lower.name).hits, client.stats().leases) == (2, 0)


def test_anything_else_that_kv_depends_on_is_a_miss(lower):
    prompt = Prompt(tokens(256))
    with store(**lower.settings) as user:
        assert user.put(prompt) == user.client.lookup(prompt) == 256
        changes = {"salt": "s"}, {"adapter": "a"}, {"media": ["image"]}, {"tokens": tokens(256, 9)}
        for other in (replace(prompt, **change) for change in changes):
            assert (user.client.lookup(other), user.client.get(other)) == (0, None)
        for layout in (
            replace(LAYOUT, model="other"),
            replace(LAYOUT, model="m@revision"),
            KVLayout.from_parts("m", gqa(dtype="bfloat16")),
            KVLayout.from_parts("m", gqa(), scales={(1, "v"): 2}),
        ):
            with StoreClient(user.address, layout) as client:
                assert (client.lookup(prompt), client.get(prompt)) == (0, None)
        assert user.client.stats().misses == 8


def test_the_longest_prefix_is_found_and_a_put_pulls_only_what_is_new(lower):
    with store(**lower.settings) as user:
        assert (user.put(tokens(255)), user.put(tokens(600))) == (0, 512)
        cache = user.connector.cache
        write(cache, user.tables, range(1024), salt=0)
        write(cache, user.tables, range(512), salt="were these pulled, the gets would see it")
        offer = user.connector.offer(tokens(1024), user.tables)
        assert user.client.put(tokens(1024), offer.ticket) == user.put(tokens(1024)) == 1024
        forked = [*tokens(700), *[7] * 400]
        assert [user.get(prompt) for prompt in (tokens(300), forked, tokens(2000))] == [
            256,
            512,
            1024,
        ]
        assert user.client.get(tokens(2000), start=1024) is None
        assert user.tier("memory").entries == 4


def test_what_memory_evicted_comes_from_the_tier_below(lower):
    with store(entries=3, **lower.settings) as user:
        for first in range(4):
            assert user.put(tokens(512, first)) == 512
        assert [user.get(tokens(512, first)) for first in range(4)] == [512] * 4
        assert user.tier(lower.name).hits >= 5
        assert user.tier("memory").bytes <= 3 * ENTRY_BYTES


def test_a_delete_reaches_every_tier(lower):
    with store(**lower.settings) as user:
        user.put(tokens(1024))
        leased = user.client.get(tokens(1024))
        user.client.delete(tokens(1024), start=600)
        user.put(tokens(2048, first=1))
        assert (user.get(tokens(1024)), user.pull(tokens(1024), leased)) == (512, 1024)
    with store(**lower.settings) as user:
        assert user.get(tokens(1024)) == 512


def test_many_users_at_once_in_too_little_memory(lower):
    def use(user, seed):
        rng, hits = random.Random(seed), 0
        for _ in range(12):
            prompt = tokens(rng.choice([256, 600, 800]), first=rng.randrange(5))
            user.put(prompt)
            hits += bool(user.get(prompt))
        return hits

    with store(entries=13, **lower.settings) as first, ThreadPoolExecutor(4) as threads:
        users = [User(first.stack, first.address) for _ in range(4)]
        assert list(threads.map(use, users, range(4))) == [12] * 4
        wait_until(lambda: first.tier("memory").bytes == first.tier("memory").entries * ENTRY_BYTES)


def test_the_bytes_move_over_each_transport(transport):
    with store(transport=transport) as first:
        user = User(first.stack, first.address, transport=transport)
        assert user.put(tokens(512)) == user.get(tokens(512)) == 512
        assert user.receipt.transport == transport


def test_an_entry_being_read_is_never_evicted():
    with store(entries=3) as user:
        user.put(tokens(512))
        leased = user.client.get(tokens(512))
        assert [user.put(tokens(768, first)) for first in (1, 2)] == [256, 256]
        other = user.client.get(tokens(256, first=2))
        with pytest.raises(errors.OverloadedError, match="being read"):
            user.put(tokens(256, first=3))
        assert (user.pull(tokens(512), leased), user.pull(tokens(256, 2), other)) == (512, 256)
        assert user.put(tokens(768, first=3)) == 768


def test_eviction_takes_suffixes_first():
    with store(entries=4) as user:
        user.put(tokens(1024))
        for first in (1, 2, 3):
            user.put(tokens(256, first))
        assert [user.get(tokens(1024, first)) for first in range(4)] == [256] * 4


def test_an_entry_is_visible_only_once_every_rank_has_confirmed(opened):
    parts, prompt = gqa(), tokens(256)
    ranks = deployment(opened, parts, 256, Sharding(tp=2))
    with store() as user, ThreadPoolExecutor(1) as thread:
        for ending in ("revoke", "advance"):
            fast, slow = (
                at.offer(prompt, rank.tables, filled=n)
                for (rank, at), n in zip(ranks, (256, 255), strict=True)
            )
            putting = thread.submit(
                user.client.put, prompt, Ticket.merge([fast.ticket, slow.ticket])
            )
            wait_until(lambda: user.tier("memory").bytes)
            assert (user.client.lookup(prompt), user.client.get(prompt)) == (0, None)
            if ending == "revoke":
                slow.revoke()
                assert isinstance(putting.exception(), errors.LeaseLostError)
                wait_until(lambda: not user.tier("memory").bytes)
            else:
                slow.advance(256)
                assert putting.result() == user.client.lookup(prompt) == 256


def test_a_wrong_ticket_stores_nothing(opened):
    [(rank, half), _] = deployment(opened, gqa(), 256, Sharding(tp=2))
    with store() as user:
        with pytest.raises(errors.IncompatibleLayoutsError, match="every rank"):
            user.client.put(tokens(256), half.offer(tokens(256), rank.tables).ticket)
        with pytest.raises(errors.PromptMismatchError):
            user.client.put(tokens(256), user.connector.offer(tokens(256, 1), user.tables).ticket)
        wait_until(lambda: not user.tier("memory").bytes)


def test_a_dead_ticket_evicts_nothing():
    with store(entries=4) as user:
        user.put(tokens(1024))
        offer = user.connector.offer(tokens(1024, first=1), user.tables)
        offer.revoke()
        with pytest.raises(errors.LeaseRevokedError):
            user.client.put(tokens(1024, first=1), offer.ticket)
        assert user.get(tokens(1024)) == 1024


def test_models_of_any_sizes_share_the_memory():
    with store(entries=40) as first:
        layouts = [KVLayout.from_parts(f"m{n}", gqa(channels=3 + n)) for n in range(MAX_POOLS + 2)]
        users = [User(first.stack, first.address, layout) for layout in layouts]
        assert [user.put(tokens(512, n)) for n, user in enumerate(users)] == [512] * len(users)
        assert [user.get(tokens(512, n)) for n, user in enumerate(users)] == [512] * len(users)


def test_what_cannot_be_stored_is_named():
    with pytest.raises(errors.LayoutError, match="pieces of 3 tokens"):
        StoreClient(
            "127.0.0.1:1", KVLayout.from_parts("m", [Part(0, "k", 1, 8, "float32", compression=3)])
        )
    with store(memory=1000) as user, pytest.raises(errors.OverloadedError, match="--memory"):
        user.put(tokens(256))


def test_from_asyncio():
    async def use(user):
        async with AsyncStoreClient(user.address, LAYOUT) as client:
            offer = user.connector.offer(tokens(300), user.tables)
            assert (
                await client.put(tokens(300), offer.ticket)
                == await client.lookup(tokens(300))
                == 256
            )
            user.connector.release(await client.get(tokens(300)))
            await client.delete(tokens(300))
            assert await client.get(tokens(300)) is None
            return await client.stats()

    with store() as user:
        assert asyncio.run(use(user)).tiers["memory"].hits == 1


GOLDEN = [
    "a1467417297b7f055f77cf449d9a7e8ad975103f95e299cc399a026e74e118a7",
    "d97f83d825ca229f6776535604027bd2f90e1f8d87a98273d0780d02a1c4b581",
]


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_keys_are_the_same_in_every_interpreter(hash_seed):
    program = """
from kvtransfer import KVLayout, Part, Prompt
from kvtransfer.layout.canonical import EntryFormat
parts = [Part(layer, name, 2, 8, "bf16") for layer in range(2) for name in "vk"]
prompt = Prompt(range(600), salt="salt", adapter="lora", media=["image"])
print(*(key.hex() for key in EntryFormat.of(KVLayout.from_parts("m@1", parts)).keys(prompt)))
"""
    command, env = [sys.executable, "-c", program], os.environ | {"PYTHONHASHSEED": hash_seed}
    assert subprocess.check_output(command, env=env, text=True).split() == GOLDEN
