"""What is special to `ucx`: its two ways to read, and reads that nobody can cancel."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest

from kvtransfer import Connector, KVLayout, PagedCache, Sharding, Trust
from kvtransfer.errors import (
    ConfigError,
    OverloadedError,
    PeerUnavailableError,
    QuarantinedError,
    TransportUnavailableError,
)
from kvtransfer.native import pipes, slots
from kvtransfer.transport.chunks.connection import DataConnection
from kvtransfer.transport.ucx import rdma
from kvtransfer.transport.ucx import transport as ucx
from kvtransfer.transport.ucx.nixl import Agent, bindings
from kvtransfer.transport.ucx.staging import StagingSender
from tests.cells import gqa
from tests.cluster import reserved_port
from tests.ranks import RDMA_PORT, RankProcess, connect, holds, shuffled_tables, write
from tests.waiting import wait_until

TOKENS = 1024
PARTS = gqa(layers=4, heads=4, channels=128, dtype="bfloat16")
SOURCE = KVLayout.from_parts("m", PARTS, block_size=32)  # Pages of 32 KiB.
BLOCKS, TABLES = shuffled_tables(SOURCE, TOKENS, seed=0)

over_tcp = pytest.mark.skipif(bool(RDMA_PORT), reason="it needs UCX to fall back to TCP")


@pytest.fixture(scope="module")
def source(device):
    with RankProcess(SOURCE, TOKENS, device, transport="ucx") as process:
        yield process


@pytest.fixture
def path(monkeypatch):
    """Counts the descriptors that the reader posts, and the chunks that it has packed."""
    seen, read, stage = SimpleNamespace(descriptors=0, packed=0), Agent.read, ucx.stage

    def counted_read(agent, peer, theirs, *rest):
        seen.descriptors += len(theirs.starts)
        return read(agent, peer, theirs, *rest)

    def counted_stage(*arguments):
        seen.packed += 1
        return stage(*arguments)

    monkeypatch.setattr(Agent, "read", counted_read)
    monkeypatch.setattr(ucx, "stage", counted_stage)
    return seen


@pytest.fixture
def tcp(monkeypatch):
    """Over TCP, a read is still in flight when the call that posts it returns."""
    if not RDMA_PORT:
        monkeypatch.setenv("UCX_TLS", "tcp")


def after_the_next_post(monkeypatch, action):
    poll, pending = Agent._poll, [action]

    def interrupted(agent, method, handle):
        running = poll(agent, method, handle)
        while pending:
            pending.pop()()
        return running

    monkeypatch.setattr(Agent, "_poll", interrupted)
    return pending


@pytest.mark.parametrize(
    ("arrangement", "packed"),
    [
        ({"block_size": 32}, False),
        ({"block_size": 4}, True),
        ({"block_size": 32, "sharding": Sharding(tp=2), "rank": 1}, True),
        ({"block_size": 32, "sharding": Sharding(tp=2, dcp=2), "rank": 1}, True),
    ],
    ids=["large pages", "small pages", "half the heads", "every other token"],
)
def test_large_fragments_are_read_directly_and_small_ones_packed(
    opened, source, device, path, rdma_packets, arrangement, packed
):
    layout = KVLayout.from_parts("m", PARTS, **arrangement)
    blocks, tables = shuffled_tables(layout, TOKENS, seed=0)
    reader = opened(connect(PagedCache.allocate(layout, blocks, device), transport="ucx"))
    receipt = reader.pull(source.offer(TOKENS), range(TOKENS), tables).result()
    assert holds(reader.cache, tables, range(TOKENS))
    if packed:
        assert path.descriptors - 1 == path.packed <= 4  # One more for the probe.
    else:
        assert path.packed == 0 < path.descriptors - 1 <= 8 * TOKENS // 32
    assert not RDMA_PORT or rdma_packets() >= receipt.bytes / 4096


def test_the_few_small_fragments_of_one_token_are_read_directly(opened, source, device, path):
    layout, last = KVLayout.from_parts("m", PARTS, block_size=32), range(TOKENS - 1, TOKENS)
    reader = opened(connect(PagedCache.allocate(layout, BLOCKS, device), transport="ucx"))
    reader.pull(source.offer(TOKENS), range(TOKENS), TABLES, start=last.start).result()
    assert holds(reader.cache, TABLES, last)
    assert (path.packed, path.descriptors - 1) == (0, len(layout.planes))


def test_small_pages_that_lie_side_by_side_are_read_as_one(opened, path):
    layout, blocks = KVLayout.from_parts("m", PARTS, block_size=4), range(TOKENS // 4)
    caches = [PagedCache.allocate(layout, len(blocks)) for _ in range(2)]
    for tensor in caches[0].tensors:
        tensor.random_()
    source = opened(connect(caches[0], listen="127.0.0.1:0"))
    reader = opened(connect(caches[1], transport="ucx"))
    reader.pull(source.offer(range(TOKENS), blocks).ticket, range(TOKENS), blocks).result()
    assert (path.packed, path.descriptors - 1) == (0, len(layout.planes))
    assert all(map(lambda a, b: a.equal(b), caches[0].tensors, caches[1].tensors))


@pytest.mark.parametrize(("order", "reads"), [("lbnhpd", 4), ("lbhnpd", 4), ("blhnpd", 1)])
def test_k_beside_v_in_blocks_that_descend_is_one_read_for_each_tensor(opened, path, order, reads):
    layout, down = KVLayout.from_parts("m", PARTS, order=order), list(range(TOKENS // 16))[::-1]
    caches = [PagedCache.allocate(layout, len(down)) for _ in range(2)]
    write(caches[0], [down], range(TOKENS))
    source = opened(connect(caches[0], listen="127.0.0.1:0"))
    reader = opened(connect(caches[1], transport="ucx"))
    reader.pull(source.offer(range(TOKENS), down).ticket, range(TOKENS), down).result()
    assert holds(caches[1], [down], range(TOKENS))
    assert (path.packed, path.descriptors - 1) == (0, reads)


def test_v_is_read_directly_although_a_transposed_k_is_packed(opened, source, device, path):
    layout = KVLayout.from_parts("m", PARTS, block_size=32, transpose_k=True)
    reader = opened(connect(PagedCache.allocate(layout, BLOCKS, device), transport="ucx"))
    reader.pull(source.offer(TOKENS), range(TOKENS), TABLES).result()
    assert holds(reader.cache, TABLES, range(TOKENS))
    assert path.packed == 2 and path.descriptors > 4 * TOKENS // 32 // 2  # K takes two tiles.


@pytest.mark.parametrize("block_size", [32, 4], ids=["direct", "packed"])
def test_a_peer_killed_in_mid_read(opened, tcp, monkeypatch, block_size):
    # Soft-RoCE ends a read within its post, so there the peer dies between two of the pull's.
    monkeypatch.setattr("kvtransfer.transport.ucx.transport._STEP_BYTES", 2 << 20)
    layout = KVLayout.from_parts("m", PARTS, block_size=block_size)
    blocks, tables = shuffled_tables(layout, TOKENS, seed=0)
    doomed, spare = (opened(RankProcess(SOURCE, TOKENS, transport="ucx")) for _ in range(2))
    reader = opened(connect(PagedCache.allocate(layout, blocks), transport="ucx"))
    reader.pull(doomed.offer(1), range(1), tables).result()
    ticket, pending = doomed.offer(TOKENS), after_the_next_post(monkeypatch, doomed.kill)
    pull = reader.pull(ticket, range(TOKENS), tables)
    with pytest.raises((PeerUnavailableError, QuarantinedError), match=r"127\.0\.0\.1"):
        pull.result()
    assert not pending
    wait_until(pull.done, 120)
    assert not holds(reader.cache, tables, range(TOKENS))
    reader.pull(spare.offer(TOKENS), range(TOKENS), tables).result()
    assert holds(reader.cache, tables, range(TOKENS))


@over_tcp
def test_blocks_stay_in_quarantine_while_a_frozen_peer_may_still_write(opened, tcp, monkeypatch):
    source = opened(RankProcess(SOURCE, TOKENS, transport="ucx"))
    reader = opened(connect(PagedCache.allocate(SOURCE, BLOCKS), transport="ucx"))
    reader.pull(source.offer(1), range(1), TABLES).result()
    ticket, read, pulls = source.offer(TOKENS), Agent.read, []

    def frozen_first(*arguments):
        source.freeze()
        wait_until(lambda: pulls)[0].cancel()
        return read(*arguments)

    monkeypatch.setattr(Agent, "read", frozen_first)
    pulls.append(reader.pull(ticket, range(TOKENS), TABLES))
    with pytest.raises(QuarantinedError, match="cancelled"):
        pulls[0].result()
    assert not pulls[0].done() and not holds(reader.cache, TABLES, range(TOKENS))
    source.thaw()
    wait_until(pulls[0].done)
    assert holds(reader.cache, TABLES, range(TOKENS))  # So the bytes did land late.


@over_tcp
def test_tcp_in_place_of_rdma_is_reported(opened, tcp, monkeypatch, caplog):
    source = opened(RankProcess(SOURCE, TOKENS, transport="ucx"))
    monkeypatch.setattr("kvtransfer.cache.memfd.is_held", lambda *_: False)  # As on another host.
    monkeypatch.setattr(rdma, "active_ports", lambda: ["lo"])
    for choice, used in [("ucx", "ucx"), ("auto", "zmq")]:
        caplog.clear()
        reader = opened(connect(PagedCache.allocate(SOURCE, BLOCKS), transport=choice))
        assert reader.pull(source.offer(40), range(40), TABLES).result().transport == used
        assert caplog.text.count("UCX chose TCP, not RDMA") == reader.fallbacks["ucx"] == 1


def test_no_warning_where_ucx_is_not_on_tcp(opened, source, device, caplog):
    reader = opened(connect(PagedCache.allocate(SOURCE, BLOCKS, device), transport="ucx"))
    reader.pull(source.offer(40), range(40), TABLES).result()
    assert "TCP" not in caplog.text and not reader.fallbacks


@pytest.mark.skipif(not RDMA_PORT, reason="it needs an RDMA device")
def test_auto_takes_rdma_to_another_host(opened, source, device, monkeypatch):
    monkeypatch.setattr("kvtransfer.cache.memfd.is_held", lambda *_: False)
    reader = opened(connect(PagedCache.allocate(SOURCE, BLOCKS, device)))
    assert reader.pull(source.offer(40), range(40), TABLES).result().transport == "ucx"


def test_a_device_that_does_not_exist_is_named():
    with pytest.raises(ConfigError, match="--ucx-devices names nosuch0:1; this host has"):
        cache = PagedCache.allocate(SOURCE, 1)
        connect(cache, transport="ucx", ucx_devices="nosuch0:1", trust=Trust(insecure=True)).close()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"nixl_backend": "efa"}, "--nixl-backend is efa; choose from UCX, LIBFABRIC"),
        ({"nixl_backend": "libfabric", "trust": Trust()}, "without a cluster token"),
    ],
)
def test_a_back_end_that_is_unknown_or_would_listen_everywhere_is_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        Connector(PagedCache.allocate(SOURCE, 1), transport="ucx", **options)


def test_the_chosen_back_end_is_the_one_that_nixl_is_asked_for(monkeypatch):
    """NIXL is stood in for, since libfabric would listen on every device."""
    agent = mock.Mock(**{"createBackend.side_effect": RuntimeError("no EFA device")})
    monkeypatch.setattr(bindings(), "nixlAgent", lambda *_: agent)
    options = {"transport": "ucx", "nixl_backend": " libfabric", "trust": Trust(insecure=True)}
    with pytest.raises(ConfigError, match=r"LIBFABRIC could not start \(no EFA device\)"):
        Connector(PagedCache.allocate(SOURCE, 1), **options)
    assert agent.createBackend.call_args[0][0] == "LIBFABRIC"


def test_sides_with_different_back_ends_say_so(opened, monkeypatch):
    cache, trust = PagedCache.allocate(SOURCE, BLOCKS), Trust(insecure=True)
    monkeypatch.setattr(ucx, "Agent", lambda backend, *rest: Agent("UCX", *rest))
    source = opened(connect(cache, listen="127.0.0.1:0", nixl_backend="LIBFABRIC", trust=trust))
    reader = opened(connect(PagedCache.allocate(SOURCE, BLOCKS), transport="ucx"))
    with pytest.raises(TransportUnavailableError, match="back end is LIBFABRIC, and ours is UCX"):
        reader.pull(source.offer(range(40), TABLES).ticket, range(40), TABLES).result()


def test_the_cache_of_registrations_is_bounded_unless_the_user_says_otherwise():
    for given, bound in [({}, "1024"), ({"UCX_RCACHE_MAX_UNRELEASED": "7"}, "7")]:
        with mock.patch.dict(os.environ, given, clear=True):
            bindings()
            assert os.environ["UCX_RCACHE_MAX_UNRELEASED"] == bound


def test_with_its_data_port_closed_a_source_is_still_read_directly(
    opened, source, device, monkeypatch, caplog
):
    closed = opened(reserved_port())
    monkeypatch.setattr(
        DataConnection, "_dial", lambda _, to: to.connect(f"tcp://127.0.0.1:{closed}")
    )
    reader = opened(connect(PagedCache.allocate(SOURCE, BLOCKS, device), transport="ucx"))
    reader.pull(source.offer(TOKENS), range(TOKENS), TABLES).result()
    assert holds(reader.cache, TABLES, range(TOKENS)) and "leases go over gRPC" in caplog.text


def test_a_staging_slot_is_reused_only_once_its_reader_or_its_lease_is_done(opened):
    source = opened(connect(PagedCache.allocate(SOURCE, 1), listen="127.0.0.1:0", lease_ttl=600))
    offers = {name: source.offer([1], [0]) for name in (b"first", b"second", b"third")}
    table = pipes.mutexes(1, slots.TABLE_BYTES)
    stager = StagingSender(0, pipes.address_of(table), source._lease_service._shared.address)

    def deliver(connection, number, pack=int):
        request = SimpleNamespace(id=number, lease=offers[connection].ticket.sources[0].lease)
        return stager.deliver(
            SimpleNamespace(connection=connection, request=request, nbytes=1, pack=pack)
        )

    first = [deliver(b"first", number) for number in (1, 2)]
    others = [deliver(b"second", number) for number in range(1, slots.COUNT - 1)]
    assert len({*first, *others}) == slots.COUNT
    with pytest.raises(OverloadedError):
        deliver(b"third", 1)
    stager.acknowledge(b"first", 1)
    assert deliver(b"third", 1) == first[0]
    offers[b"first"].revoke()

    def while_it_is_packed(_):
        with pytest.raises(OverloadedError):
            deliver(b"third", 3)

    assert deliver(b"third", 2, while_it_is_packed) == first[1]
    with pytest.raises(OverloadedError):
        deliver(b"third", 3)
