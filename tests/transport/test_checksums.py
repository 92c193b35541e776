"""`verify_checksums`, on every transport."""

import threading

import numpy as np
import pytest
import torch

from kvtransfer import KVLayout, PagedCache, Sharding, Ticket
from kvtransfer.connector.reader.task import PullTask
from kvtransfer.errors import CorruptDataError
from kvtransfer.kernels import kernel_for
from kvtransfer.transport.chunks import checksums
from kvtransfer.transport.chunks.checksums import ChecksumSender
from tests.cells import gqa
from tests.ranks import connect, holds, shuffled_tables, write

TOKENS = 700


@pytest.fixture
def pair(opened, device, transport):
    """Two source ranks, and a reader of another layout."""

    def make(dtype="bfloat16", **options):
        sources = []
        for rank in range(2):
            parts = gqa(heads=4, channels=128, dtype="bfloat16")
            layout = KVLayout.from_parts("m", parts, sharding=Sharding(tp=2), rank=rank)
            blocks, tables = shuffled_tables(layout, TOKENS, rank)
            write(cache := PagedCache.allocate(layout, blocks, device), tables, range(TOKENS))
            sources.append((opened(connect(cache, listen="127.0.0.1:0")), tables))
        parts = gqa(heads=4, channels=128, dtype=dtype)
        layout = KVLayout.from_parts("m", parts, block_size=24, order="hnd")
        blocks, tables = shuffled_tables(layout, TOKENS, 2)
        cache = PagedCache.allocate(layout, blocks, device)
        reader = opened(connect(cache, transport=transport, **options))

        def pull():
            tickets = [source.offer(range(TOKENS), theirs).ticket for source, theirs in sources]
            return reader.pull(Ticket.merge(tickets), range(TOKENS), tables).result()

        return pull, cache, tables

    return make


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float8_e4m3fn"])
def test_the_source_hashes_every_byte_that_was_pulled(pair, monkeypatch, transport, dtype):
    deliver, tiles_of, hashed = ChecksumSender.deliver, checksums.tiles_of, []

    def counted(moves, *rest):
        hashed.extend(move.nbytes for move in moves)
        return tiles_of(moves, *rest)

    monkeypatch.setattr(checksums, "tiles_of", counted)
    monkeypatch.setattr(
        ChecksumSender,
        "deliver",
        lambda self, chunk: (
            hashed.append(chunk.selection.nbytes(chunk.runs)) or deliver(self, chunk)
        ),
    )
    pull, cache, tables = pair(dtype, verify_checksums=True, allow_lossy=True)
    receipt = pull()
    assert (receipt.transport, receipt.bytes) == (transport, sum(hashed))
    assert receipt.converted == (dtype != "bfloat16")
    assert receipt.converted or holds(cache, tables, range(TOKENS))


@pytest.mark.parametrize("verify", [False, True])
def test_a_bit_that_flips_on_landing_is_caught_only_with_the_option(pair, monkeypatch, verify):
    pull, cache, tables = pair(verify_checksums=verify)
    read = PullTask._read

    async def damaged(task, rank, moves, sink):
        await read(task, rank, moves, sink)
        if 3 in moves[0].dst.heads:
            cache.view(1, "v").view(torch.int16)[tables[0][-1], 3, 3, 127] ^= 1
            cache.tensors[0].any().item()  # It waits for the device.

    monkeypatch.setattr(PullTask, "_read", damaged)
    if verify:
        with pytest.raises(CorruptDataError, match="differs from its source"):
            pull()
    else:
        assert pull().tokens == TOKENS and not holds(cache, tables, range(TOKENS))


def test_a_bit_that_flips_before_its_conversion_is_caught(pair, monkeypatch):
    pull, *_ = pair("float32", verify_checksums=True)
    digest = checksums.digest

    def damaged(kernel, native, packed):
        packed[-1] ^= threading.current_thread().name.startswith("kvtransfer-torch")
        return digest(kernel, native, packed)

    monkeypatch.setattr(checksums, "digest", damaged)
    with pytest.raises(CorruptDataError, match="differs from its source"):
        pull()


def test_a_long_verification_keeps_its_lease(opened, monkeypatch):
    layout, verify = KVLayout.from_parts("m", gqa()), checksums.Verifier.verify
    source = opened(connect(PagedCache.allocate(layout, 1), listen="127.0.0.1:0", lease_ttl=1.5))
    reader = opened(connect(PagedCache.allocate(layout, 1), verify_checksums=True))

    async def after_a_whole_ttl(*arguments):
        unrenewed = source.offer(range(16), [0])
        while not unrenewed.done():
            await reader._loop.sleep(0.05)
        await verify(*arguments)

    monkeypatch.setattr(checksums.Verifier, "verify", after_a_whole_ttl)
    assert reader.pull(source.offer(range(16), [0]).ticket, range(16), [0]).result().tokens == 16


@pytest.mark.parametrize("size", [1, 2, 3, 6, 12, 40, 4096, (1 << 20) + 8])
def test_the_checksum_is_the_sum_of_each_word_times_its_key(device, size):
    data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    words = np.pad(data, (0, -size % 4)).view("<u4").astype(np.uint64)
    mixed = np.arange(len(words), dtype=np.uint32) * np.uint32(0x9E3779B1)
    keys = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B) | 1
    there = torch.from_numpy(data).to(device)
    assert kernel_for(there.device).checksum(there) == int((words * keys).sum()) % 2**63


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("theirs", "ours"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_the_host_and_a_gpu_agree_on_checksums(opened, theirs, ours, transposed):
    layout = KVLayout.from_parts("m", gqa(channels=5, dtype="bfloat16"), transpose_k=transposed)
    write(cache := PagedCache.allocate(layout, 3, theirs), [[2, 0, 1]], range(40))
    source = opened(connect(cache, listen="127.0.0.1:0"))
    reader = opened(connect(PagedCache.allocate(layout, 3, ours), verify_checksums=True))
    assert reader.pull(source.offer(range(40), [2, 0, 1]).ticket, range(40), [0, 1, 2]).result()
