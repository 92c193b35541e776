"""One suite for every transport, with the source in another process."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from kvtransfer import KVLayout, PagedCache, Readers, Ticket
from kvtransfer.connector.reader.pull import PullState
from kvtransfer.errors import (
    LeaseLostError,
    PeerUnavailableError,
    TicketReplayedError,
    TransportUnavailableError,
)
from kvtransfer.transport.chunks.server import Chunk
from tests.cells import Rank, Truth, gqa, mla, random_parts, random_ranks, random_sparse_parts
from tests.ranks import RankProcess, connect, holds, shuffled_tables, write
from tests.waiting import wait_until

TOKENS = 1500
PARTS = gqa(layers=6, heads=4, channels=128, dtype="bfloat16")  # 18 MB, so many chunks.
SOURCE = KVLayout.from_parts("m", PARTS, block_size=16)
DESTINATION = KVLayout.from_parts("m", PARTS, block_size=24, order="hnd")
BLOCKS, TABLES = shuffled_tables(DESTINATION, TOKENS, seed=0)


@pytest.fixture(scope="module")
def source(device):
    with RankProcess(SOURCE, TOKENS, device) as process:
        yield process


@pytest.fixture
def reader(opened, device):
    def make(**options):
        return opened(connect(PagedCache.allocate(DESTINATION, BLOCKS, device), **options))

    return make


def on_first_write(monkeypatch, action):
    """Do something in the middle of a pull: after its claim, and before any byte lands."""
    writing, pending = PullState.writing, [action]

    def interrupted(state):
        while pending:
            pending.pop()()
        return writing(state)

    monkeypatch.setattr(PullState, "writing", interrupted)


def mapped_pools():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "memfd:kvtransfer" in line and " r--s " in line}


def test_a_range_of_tokens_arrives_and_the_lease_ends(source, reader, transport):
    connector = reader(transport=transport)
    pull = connector.pull(source.offer(TOKENS), range(TOKENS), TABLES, start=48, stop=TOKENS - 1)
    receipt = pull.result()
    assert (receipt.transport, receipt.tokens) == (transport, TOKENS - 49)
    assert receipt.bytes == receipt.tokens * 6 * 2 * 4 * 128 * 2
    assert holds(connector.cache, TABLES, range(48, TOKENS - 1))
    assert not any(tensor[TABLES[0][:2]].any() for tensor in connector.cache.tensors)
    assert source.call("ending") == "released"


def test_a_pull_follows_the_watermark(source, reader, transport):
    connector = reader(transport=transport)
    pull = connector.pull(source.offer(TOKENS, filled=0), range(TOKENS), TABLES)
    for filled in (1, 700, TOKENS - 1):
        source.call("advance", filled)
        wait_until(lambda filled=filled: holds(connector.cache, TABLES, range(filled)))
        assert not pull.done()
    source.call("advance", TOKENS)
    assert pull.result().bytes == TOKENS * 6 * 2 * 4 * 128 * 2
    assert holds(connector.cache, TABLES, range(TOKENS))


def test_a_pull_follows_the_layers(opened, reader, device, transport):
    cache, connector = PagedCache.allocate(DESTINATION, BLOCKS, device), reader(transport=transport)
    write(cache, TABLES, range(100))
    offer = opened(connect(cache, listen="127.0.0.1:0")).offer(range(100), TABLES, filled=24)
    pull = connector.pull(offer.ticket, range(100), TABLES, start=10)

    def arrived():
        pages = (connector.cache.view(layer, "v")[TABLES[0][:5]] for layer in range(6))
        return [int(page.flatten(0, 1).view(torch.int16).any(-1).any(-1).sum()) for page in pages]

    for tokens, layers, expected in [
        (60, 2, [50, 50, 14, 14, 14, 14]),
        (60, 5, [50, 50, 50, 50, 50, 14]),
        (60, None, [50] * 6),
        (100, 1, [90, 50, 50, 50, 50, 50]),
    ]:
        offer.advance(tokens, layers=layers)
        wait_until(lambda expected=expected: arrived() == expected)
    assert not pull.done()
    offer.advance(100)
    assert pull.result().bytes == 90 * 6 * 2 * 4 * 128 * 2
    assert holds(connector.cache, TABLES, range(10, 100))


def test_pulls_share_connections(source, reader, transport):
    connector = reader(transport=transport)

    def connections_after_a_pull():
        connector.pull(source.offer(40), range(40), TABLES).result()
        return {each.laddr for each in psutil.Process().net_connections("tcp") if each.raddr}

    first = connections_after_a_pull()
    assert all(connections_after_a_pull() == first for _ in range(20))


def test_many_pulls_at_once(source, opened, device, transport):
    per_pull = DESTINATION.groups[0].blocks(200)
    cache = PagedCache.allocate(DESTINATION, 16 * per_pull, device)
    connector = opened(connect(cache, transport=transport))
    tables = [[list(range(first, first + per_pull))] for first in range(0, cache.blocks, per_pull)]
    tickets = [source.offer(200) for _ in tables]
    with ThreadPoolExecutor(16) as threads:
        pulls = list(threads.map(connector.pull, tickets, [range(200)] * 16, tables))
    assert {pull.result().transport for pull in pulls} == {transport}
    assert all(holds(cache, table, range(200)) for table in tables)
    assert source.call("leases") == 0


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("moment", ["before", "waiting", "reading"])
def test_a_lost_peer_is_a_typed_error(
    opened, reader, device, transport, monkeypatch, fault, moment
):
    doomed = opened(RankProcess(SOURCE, TOKENS, device, transport=transport))
    connector = reader(transport=transport, peer_timeout=1)
    ticket = doomed.offer(TOKENS, filled=16 if moment == "waiting" else None)
    if moment == "before":
        getattr(doomed, fault)()
    else:
        on_first_write(monkeypatch, getattr(doomed, fault))
    pull = connector.pull(ticket, range(TOKENS), TABLES)
    if (transport, fault, moment) == (
        "local",
        "freeze",
        "reading",
    ):  # It needs nothing of its owner.
        assert pull.result(timeout=10) and holds(connector.cache, TABLES, range(TOKENS))
        return
    with pytest.raises(PeerUnavailableError, match=r"127\.0\.0\.1"):
        pull.result(timeout=10)


@pytest.mark.parametrize("block_size", [32, 4], ids=["large pages", "small pages"])
def test_a_pull_needs_nothing_of_its_sources_python(
    opened, device, transport, tmp_path, block_size
):
    layout = KVLayout.from_parts("m", PARTS, block_size=block_size)
    blocks, tables = shuffled_tables(layout, TOKENS, seed=0)
    patient = {"lease_ttl": 120, "peer_timeout": 120, "transport": transport}
    source = opened(RankProcess(layout, TOKENS, device, **patient))
    cache = PagedCache.allocate(layout, blocks, device)
    connector = opened(connect(cache, verify_checksums=True, **patient))
    connector.pull(source.offer(1024), range(1024), tables).result()  # It makes the connections.
    for tensor in cache.tensors:
        tensor.zero_()
    ticket = source.offer(1024)
    source.call("await_filled")
    os.mkfifo(fifo := tmp_path / "fifo")
    held = opened(ThreadPoolExecutor(1)).submit(source.call, "hold_python", fifo)
    with fifo.open("w"):
        assert connector.pull(ticket, range(1024), tables).result(100).transport == transport
        assert holds(cache, tables, range(1024)) and not held.done()
        with pytest.raises(TicketReplayedError):
            connector.pull(ticket, range(1024), tables).result(100)
    assert source.call("ending") == "released"


@pytest.mark.parametrize(
    ("theirs", "ours"), [("bfloat16", "float8_e4m3fn"), ("float8_e5m2", "bfloat16")]
)
@pytest.mark.parametrize("transport", ["ucx", "zmq"])
def test_the_narrower_dtype_crosses_the_wire(opened, device, monkeypatch, transport, theirs, ours):
    layouts = (KVLayout.from_parts("m", gqa(channels=128, dtype=dtype)) for dtype in (theirs, ours))
    source, destination = (PagedCache.allocate(layout, 8, device) for layout in layouts)
    for plane in source.layout.planes:
        source.view(*plane.key).copy_(torch.randn(source.view(*plane.key).shape))
    pack, sent = Chunk.pack, []
    monkeypatch.setattr(Chunk, "pack", lambda *given: sent.append(given[0].nbytes) or pack(*given))
    offer = opened(connect(source, listen="127.0.0.1:0")).offer(range(128), range(8))
    connector = opened(connect(destination, transport=transport, allow_lossy=True))
    assert connector.pull(offer.ticket, range(128), range(8)).result().converted
    assert sum(sent) == 8 * min(cache.layout.bytes_per_block for cache in (source, destination))
    for plane in source.layout.planes:
        got = destination.view(*plane.key)
        assert got.float().equal(source.view(*plane.key).to(got.dtype).float())


def test_one_failure_does_not_condemn_a_peer(opened, reader, device, transport):
    source = opened(RankProcess(SOURCE, TOKENS, device, transport=transport, lease_ttl=2))
    connector = reader(transport=transport, peer_timeout=1)
    connector.pull(source.offer(40), range(40), TABLES).result()
    ticket = source.offer(40, filled=20)
    source.freeze()
    with pytest.raises(PeerUnavailableError):
        connector.pull(ticket, range(40), TABLES).result()
    source.thaw()
    source.call("advance", 40)
    wait_until(lambda: source.call("leases") == 0)
    assert connector.pull(source.offer(99), range(99), TABLES).result().transport == transport
    assert holds(connector.cache, TABLES, range(99))


def test_a_source_restarts_on_the_same_address(opened, reader, device, transport):
    first = opened(RankProcess(SOURCE, TOKENS, device))
    connector, address, stale = reader(transport=transport), first.call("address"), first.offer(40)
    connector.pull(first.offer(40), range(40), TABLES).result()
    first.kill()
    second = opened(RankProcess(SOURCE, TOKENS, device, listen=address))
    fresh = second.offer(99)
    with pytest.raises(LeaseLostError, match="restarted"):
        reader(transport=transport).pull(stale, range(40), TABLES).result()
    assert connector.pull(fresh, range(99), TABLES).result().transport == transport
    assert holds(connector.cache, TABLES, range(99))


def test_a_dead_peers_pool_is_unmapped(opened):
    doomed, before = opened(RankProcess(SOURCE, TOKENS)), mapped_pools()
    connector = opened(connect(PagedCache.allocate(DESTINATION, BLOCKS)))
    assert connector.pull(doomed.offer(40), range(40), TABLES).result().transport == "local"
    [pool] = mapped_pools() - before
    doomed.kill()
    wait_until(lambda: pool not in mapped_pools())


def test_auto_falls_back_once_and_a_named_transport_never(source, reader, monkeypatch, caplog):
    monkeypatch.setattr("kvtransfer.cache.memfd.is_held", lambda *_: False)  # As on another host.
    with pytest.raises(TransportUnavailableError, match="over local: it is on another host"):
        reader(transport="local").pull(source.offer(40), range(40), TABLES).result()
    assert source.call("ending") == "released"
    connector = reader()
    for _ in range(2):
        assert connector.pull(source.offer(40), range(40), TABLES).result().transport == "zmq"
    assert connector.fallbacks == {"local": 1, "ucx": 1}
    assert caplog.text.count("another host") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("theirs", "ours"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_between_host_memory_and_a_gpu(opened, theirs, ours):
    source = opened(RankProcess(SOURCE, TOKENS, theirs))
    connector = opened(connect(PagedCache.allocate(DESTINATION, BLOCKS, ours)))
    assert connector.pull(source.offer(TOKENS), range(TOKENS), TABLES).result().transport == "zmq"
    assert holds(connector.cache, TABLES, range(TOKENS))


def test_staging_does_not_grow_with_the_prompt(opened, transport):
    layout, tokens = KVLayout.from_parts("m", mla(16), block_size=64), 32768  # 604 MB
    patience = {"lease_ttl": 120, "peer_timeout": 120}  # Emulated RDMA moves a few MB a second.
    source = opened(RankProcess(layout, tokens, **patience))
    blocks, tables = shuffled_tables(layout, tokens, seed=0)
    connector = opened(
        connect(PagedCache.allocate(layout, blocks), transport=transport, **patience)
    )
    ticket, processes = source.offer(tokens), [psutil.Process(), psutil.Process(source.process.pid)]

    def private_bytes():
        return [info.rss - info.shared for info in (each.memory_info() for each in processes)]

    before, samples = private_bytes(), []
    pull = connector.pull(ticket, range(tokens), tables)
    wait_until(lambda: samples.append(private_bytes()) or pull.done(), 600)
    assert pull.result().bytes == tokens * 16 * 1152
    assert max(sum(sample) for sample in samples) - sum(before) < 256 << 20


@pytest.mark.parametrize(
    ("draw", "seed"),
    [
        *((random_parts, seed) for seed in range(12)),
        *((random_sparse_parts, seed) for seed in range(4)),
    ],
)
def test_random_deployments_through_the_connector(opened, device, transport, draw, seed):
    rng, truth, tokens = random.Random(seed), Truth(), 37
    parts = draw(rng)
    sources = [Rank(rng, at, tokens, device).fill(truth, tokens) for at in random_ranks(rng, parts)]
    destinations = [Rank(rng, at, tokens, device) for at in random_ranks(rng, parts)]
    serving = [opened(connect(rank.cache, listen="127.0.0.1:0")) for rank in sources]
    reading = [opened(connect(rank.cache, transport=transport)) for rank in destinations]
    offers = [c.offer(range(tokens), r.tables) for c, r in zip(serving, sources, strict=True)]
    ticket, readers = Ticket.merge(offer.ticket for offer in offers), Readers.new(len(reading))
    for rank, (connector, destination) in enumerate(zip(reading, destinations, strict=True)):
        assert not any(offer.done() for offer in offers)
        wanted = destination.expect(truth, range(3, tokens), tokens)
        pull = connector.pull(
            ticket, range(tokens), destination.tables, start=3, readers=readers, rank=rank
        )
        assert (pull.result().transport, pull.result().bytes) == (transport, wanted)
        assert destination.is_as_expected()
    assert {offer.wait(0) for offer in offers} == {"released"}
