"""Prefixes longer than memory, and many readers of one."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtransfer import KVLayout, Readers, Sharding, Ticket, errors
from kvtransfer.connector.reader.task import PullTask
from kvtransfer.store.disk import DiskTier
from kvtransfer.store.memory import Arena
from tests.cells import Truth, gqa
from tests.ranks import holds, write
from tests.store.stores import ENTRY_BYTES, User, deployment, store, tokens
from tests.store.test_disk import path_of
from tests.waiting import wait_until

LONG = 40 * 256


def is_idle(user):
    memory = user.tier("memory")
    return not user.client.stats().leases and memory.bytes == memory.entries * ENTRY_BYTES


def test_72_mebibytes_pass_through_32(lower, caplog):
    """With entries of 256 KiB, that is 73,728 tokens."""
    layout, prompt = KVLayout.from_parts("m", gqa(channels=32)), tokens(73_728)
    with store(memory="32MiB", **lower.settings) as first:
        assert User(first.stack, first.address, layout, longest=73_728).put(prompt) == 73_728
    with store(memory="32MiB", **lower.settings) as first:
        user = User(first.stack, first.address, layout, longest=73_728)
        assert user.client.lookup(prompt) == user.get(prompt) == 73_728
        assert (user.tier(lower.name).hits, user.receipt.bytes) == (288, 72 << 20)
    assert "kept only" not in caplog.text


@pytest.mark.parametrize("entries", [1, 2, 7])
@pytest.mark.parametrize("checksums", [False, True])
def test_a_long_prefix_streams_over_each_transport(tmp_path, transport, entries, checksums):
    options = {"transport": transport, "verify_checksums": checksums}
    with store(entries, disk=str(tmp_path), **options) as first:
        user = User(first.stack, first.address, longest=4096, **options)
        assert user.put(tokens(4096)) == user.get(tokens(4096)) == 4096
        assert user.receipt.transport == transport and user.tier("disk").hits >= 16 - entries
        wait_until(lambda: is_idle(user))


def test_a_put_that_keeps_less_says_so(caplog):
    with store(entries=5, longest=LONG) as user:
        assert user.put(tokens(LONG)) == user.get(tokens(LONG)) == 5 * 256
    assert f"a put kept only 1280 of its {LONG} tokens; raise --memory" in caplog.text


def test_a_put_goes_on_in_memory_from_where_the_disk_ends(tmp_path):
    with store(3, LONG, disk=str(tmp_path), disk_size=10 * (88 + ENTRY_BYTES)) as user:
        # Memory has three more, but a get needs room for one of the disk's.
        assert user.put(tokens(LONG)) == user.client.lookup(tokens(LONG)) == 12 * 256
        assert user.get(tokens(LONG)) == 12 * 256


def test_the_disk_keeps_what_a_ticket_streams(tmp_path):
    with store(2, disk=str(tmp_path), disk_size=10 * (88 + ENTRY_BYTES)) as user:
        user.put(tokens(2048))
        ticket = user.client.get(tokens(2048))
        assert user.put(tokens(1024, first=1)) == 768
        assert user.pull(tokens(2048), ticket) == 2048


def test_pins_do_not_keep_a_larger_entry_from_passing(tmp_path):
    large = KVLayout.from_parts("large", gqa(channels=40))
    with store(8, disk=str(tmp_path)) as user:
        other = User(user.stack, user.address, large)
        other.put(tokens(512))
        assert user.put(tokens(512)) == user.client.pin(tokens(512)) == 512
        assert other.get(tokens(512)) == user.get(tokens(512)) == 512


def test_pins_in_the_middle_of_memory_do_not_keep_a_larger_entry_from_being_put(tmp_path):
    large = KVLayout.from_parts("large", gqa(channels=40))
    with store(8, disk=str(tmp_path)) as user:
        user.put(tokens(768, first=1))
        assert user.put(tokens(512)) == user.client.pin(tokens(512)) == 512
        assert User(user.stack, user.address, large).put(tokens(512)) == 512
        assert user.get(tokens(512)) == 512


def test_pins_give_way_to_a_stream_whose_end_fills_the_rest_of_memory(tmp_path):
    with store(8, LONG, disk=str(tmp_path), disk_size=10 * (88 + ENTRY_BYTES)) as user:
        assert user.put(tokens(512, first=1)) == user.client.pin(tokens(512, first=1)) == 512
        assert user.put(tokens(LONG)) == user.get(tokens(LONG)) == (8 + 6) * 256
        assert user.get(tokens(512, first=1)) == 512


def test_pins_that_the_disk_does_not_protect_stay_and_shorten_a_stream(tmp_path):
    with store(8, LONG, disk=str(tmp_path), disk_size=3 * (88 + ENTRY_BYTES)) as user:
        assert user.put(tokens(512, first=1)) == user.client.pin(tokens(512, first=1)) == 512
        # Of memory's eight, two are pinned, and one is for the disk's entries to pass through.
        assert user.put(tokens(LONG)) == user.get(tokens(LONG)) == (3 + 5) * 256
        assert user.get(tokens(512, first=1)) == 512


def test_a_longer_turn_pulls_only_its_new_entries(tmp_path):
    with store(4, LONG, disk=str(tmp_path)) as user:
        user.put(tokens(LONG - 512))
        cache = user.connector.cache
        write(cache, user.tables, range(LONG), salt=0)
        write(cache, user.tables, range(LONG - 512), salt="were these pulled, the get would see it")
        offer = user.connector.offer(tokens(LONG), user.tables)
        assert user.client.put(tokens(LONG), offer.ticket) == user.get(tokens(LONG)) == LONG


def test_a_reader_that_has_the_start_causes_no_read_of_it(tmp_path):
    with store(4, LONG, disk=str(tmp_path)) as user:
        user.put(tokens(LONG))
    with store(4, LONG, disk=str(tmp_path)) as user:
        part = range(LONG - 700, LONG - 1)
        ticket = user.client.get(tokens(LONG), start=part.start)
        given = {"start": part.start, "stop": part.stop}
        user.connector.pull(ticket, tokens(LONG), user.tables, **given).result()
        assert holds(user.connector.cache, user.tables, part) and user.tier("disk").hits == 3


def test_a_long_prefix_leaves_the_hot_ones_in_memory(tmp_path):
    with store(16, LONG, disk=str(tmp_path)) as user:
        user.put(tokens(1024, first=1))
        assert user.put(tokens(LONG)) == user.get(tokens(LONG)) == LONG
        reads = user.tier("disk").hits
        assert (user.get(tokens(1024, first=1)), user.tier("disk").hits) == (1024, reads)


@pytest.mark.parametrize("together", [False, True], ids=["in turn", "together"])
def test_each_rank_of_a_sharded_reader_follows_the_stream(opened, tmp_path, together):
    prompt, truth = tokens(1536), Truth()
    writers = deployment(opened, gqa(), 1536, Sharding(tp=2))
    readers = deployment(opened, gqa(), 1536, Sharding(tp=2, dcp=2), block_size=64, order="hnd")
    with store(entries=2, disk=str(tmp_path)) as user:
        offers = [at.offer(prompt, rank.fill(truth, 1536).tables) for rank, at in writers]
        assert user.client.put(prompt, Ticket.merge(offer.ticket for offer in offers)) == 1536
        ticket, both, pulls = user.client.get(prompt), Readers.new(2), []
        for number, (rank, at) in enumerate(readers):
            pulls.append(at.pull(ticket, prompt, rank.tables, readers=both, rank=number))
            if not together:
                pulls[-1].result()
        for pull, (rank, _) in zip(pulls, readers, strict=True):
            assert pull.result().bytes == rank.expect(truth, range(1536), 1536)
            assert rank.is_as_expected()
        wait_until(lambda: is_idle(user))


@pytest.mark.parametrize("memory", [1024, 32], ids=["it fits", "it does not fit"])
def test_eight_readers_of_a_cold_prefix_cause_one_read_of_each_entry(lower, memory, monkeypatch):
    length = 384 * 256 if memory > 384 else 96 * 256
    monkeypatch.setattr("kvtransfer.store.memory._PATIENCE", 60)  # The host may be busy.
    with store(memory, length, **lower.settings) as user:
        user.put(tokens(length))
    with store(memory, **lower.settings) as first, ThreadPoolExecutor(8) as threads:
        users = [User(first.stack, first.address, longest=length) for _ in range(8)]
        asked = threading.Barrier(8)

        def read(user):
            asked.wait()
            ticket = user.client.get(tokens(length))
            asked.wait()
            return user.pull(tokens(length), ticket)

        assert list(threads.map(read, users)) == [length] * 8
        assert first.tier(lower.name).hits == length // 256


def test_long_puts_and_gets_share_a_small_memory(tmp_path):
    def use(user, first):
        return [(user.put(tokens(4096, first + n)), user.get(tokens(4096, first))) for n in (0, 1)]

    with store(3, disk=str(tmp_path)) as first, ThreadPoolExecutor(5) as threads:
        users = [User(first.stack, first.address, longest=4096) for _ in range(5)]
        assert list(threads.map(use, users, range(5))) == [[(4096, 4096)] * 2] * 5
        wait_until(lambda: is_idle(first))


def test_tickets_that_wait_take_no_room_from_one_that_is_pulled(tmp_path):
    with store(2, disk=str(tmp_path)) as user:
        prompts = [tokens(1024, first) for first in range(3)]
        for prompt in prompts:
            user.put(prompt)
        tickets = [(prompt, user.client.get(prompt)) for prompt in prompts]
        assert [user.pull(*each) for each in reversed(tickets)] == [1024] * 3
        with pytest.raises(errors.TicketReplayedError):
            user.pull(*tickets[0])


def test_damage_in_the_stream_fails_the_pull_and_shortens_the_next_get(tmp_path):
    with store(4, LONG, disk=str(tmp_path)) as user:
        user.put(tokens(LONG))
        with path_of(tmp_path, tokens(LONG), 20).open("r+b") as file:
            file.seek(1000)
            file.write(b"damage")
        with pytest.raises(errors.LeaseRevokedError, match="lost the entry at token 5,120"):
            user.get(tokens(LONG))
        assert user.client.lookup(tokens(LONG)) == user.get(tokens(LONG)) == 20 * 256
        wait_until(lambda: is_idle(user))


def test_a_cancelled_reader_frees_its_window_only_once_the_loads_have_ended(tmp_path, monkeypatch):
    with store(8, LONG, disk=str(tmp_path)) as user:
        user.put(tokens(LONG))
    read, reading, go_on = DiskTier.read, threading.Event(), threading.Event()
    monkeypatch.setattr(DiskTier, "read", lambda *a: (reading.set(), go_on.wait(), read(*a))[-1])
    with store(8, LONG, disk=str(tmp_path)) as user:
        pull = user.connector.pull(user.client.get(tokens(LONG)), tokens(LONG), user.tables)
        assert reading.wait(30)
        freed = []
        monkeypatch.setattr(
            Arena, "free", lambda *given, free=Arena.free: freed.append(free(*given))
        )
        pull.cancel()
        wait_until(lambda: not user.client.stats().leases)
        user.client.delete(tokens(LONG))
        try:
            assert not freed
        finally:
            go_on.set()
        wait_until(lambda: not user.tier("memory").bytes)


def test_a_put_whose_source_is_lost_midway_keeps_only_what_was_confirmed(tmp_path):
    with store(4, LONG, disk=str(tmp_path)) as user, ThreadPoolExecutor(1) as thread:
        write(user.connector.cache, user.tables, range(2560 + 100), salt=0)
        offer = user.connector.offer(tokens(LONG), user.tables, filled=2560 + 100)
        putting = thread.submit(user.client.put, tokens(LONG), offer.ticket)
        wait_until(lambda: user.tier("disk").entries == 10)
        offer.revoke()
        assert isinstance(putting.exception(), errors.LeaseLostError)
        assert user.get(tokens(LONG)) == 2560
        wait_until(lambda: is_idle(user))


def test_a_part_that_was_written_over_as_it_was_read_is_not_kept(tmp_path, monkeypatch):
    with store(4, LONG, disk=str(tmp_path)) as user:
        offer, read = user.connector.offer(tokens(LONG), user.tables), PullTask._read
        monkeypatch.setattr(PullTask, "_read", lambda *given: offer.revoke() or read(*given))
        with pytest.raises(errors.LeaseRevokedError):
            user.client.put(tokens(LONG), offer.ticket)
        assert user.client.lookup(tokens(LONG)) == 0


def test_a_lookup_does_not_promise_an_entry_that_cannot_pass_through_memory(tmp_path):
    with store(disk=str(tmp_path)) as user:
        user.put(tokens(256))
    with store(memory=ENTRY_BYTES - 1, disk=str(tmp_path)) as user:
        assert user.client.lookup(tokens(256)) == user.get(tokens(256)) == 0
