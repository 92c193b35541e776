"""Random pairs of deployments, planned and run by a real kernel, against the per-cell reference."""

import random
from dataclasses import replace

import pytest
import torch

from kvtransfer import KVLayout
from kvtransfer.kernels import kernel_for
from kvtransfer.plan import Copy, Planner, block_tables
from tests.cells import Rank, Truth, gqa, mla, random_parts, random_ranks, random_sparse_parts

BATCHES, PAIRS_PER_BATCH = 10, 200


@pytest.fixture(scope="module")
def kernel(device):
    return kernel_for(torch.empty(0, device=device).device, threads=2)


def run(kernel, sources, destination, tokens, offered, parts=None, limit=1 << 30):
    """Returns the bytes that the kernel was told to write."""
    planner = Planner([source.layout for source in sources], destination.layout)
    ours = block_tables(
        destination.layout, destination.cache.pools, destination.tables, tokens, tokens.stop
    )
    theirs = [
        block_tables(s.layout, s.cache.pools, s.tables, range(offered), offered - 1)
        for s in sources
    ]
    copies = []
    for part in parts or [tokens]:
        for move in planner.plan(tokens.start, tokens.stop, part):
            for chunk in move.chunks(limit):
                source = sources[chunk.source].cache
                chunk.src.check(chunk.runs, offered)
                src = chunk.src.locate(chunk.runs, source.addresses, theirs[chunk.source])
                dst = chunk.dst.locate(chunk.runs, destination.cache.addresses, ours)
                copies.append(Copy(src, dst, chunk.runs.counts, chunk.src.row))
                assert chunk.nbytes <= max(limit, chunk.src.row.nbytes)
    kernel.run(copies)
    return sum(copy.nbytes for copy in copies)


def check_pair(kernel, seed, draw=random_parts):
    rng, truth = random.Random(seed), Truth(seed)
    parts = draw(rng)
    offered = rng.choice([1, 2, 3, 15, 16, 17, rng.randint(1, 70)])
    stop = offered if any(part.state for part in parts) else offered - rng.randint(0, 1)
    tokens = range(rng.choice([0, rng.randint(0, stop)]), stop)
    watermark = rng.choice([tokens.start, rng.randint(tokens.start, stop)])
    steps = [part for part in (range(tokens.start, watermark), range(watermark, stop)) if part]
    sources = [
        Rank(rng, layout, offered, kernel.device).fill(truth, offered)
        for layout in random_ranks(rng, parts)
    ]
    layouts = random_ranks(rng, parts)
    for layout in rng.sample(layouts, min(len(layouts), 3)):
        destination = Rank(rng, layout, offered, kernel.device)
        wanted = destination.expect(truth, tokens, stop)
        limit = rng.choice([1 << 30, 1 << 30, 4096, 700])
        written = run(kernel, sources, destination, tokens, offered, steps, limit)
        # Every wanted byte is right and no other changed; with as many written, none was twice.
        assert destination.is_as_expected(), f"seed {seed}"
        assert written == wanted, f"seed {seed}"


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_wanted_cell_is_written_once_and_nothing_else(kernel, batch):
    for seed in range(batch * PAIRS_PER_BATCH, (batch + 1) * PAIRS_PER_BATCH):
        check_pair(kernel, seed)


def test_chunked_and_compressed_cells_are_written_once_and_nothing_else(kernel):
    for seed in range(PAIRS_PER_BATCH):
        check_pair(kernel, seed, random_sparse_parts)


@pytest.mark.parametrize("offered", [31, 32, 33])
@pytest.mark.parametrize("held", [0, 1, -1, "all"])
def test_destination_already_holds_some_blocks(kernel, offered, held):
    rng, truth = random.Random(0), Truth()
    layouts = [KVLayout.from_parts("m", gqa(), block_size=size) for size in (16, 8)]
    source = Rank(rng, layouts[0], offered, kernel.device).fill(truth, offered)
    destination = Rank(rng, layouts[1], offered, kernel.device)
    start = offered if held == "all" else held % len(destination.tables[0]) * 8
    wanted = destination.expect(truth, range(start, offered), offered)
    assert run(kernel, [source], destination, range(start, offered), offered) == wanted
    assert destination.is_as_expected()


@pytest.mark.parametrize(
    ("parts", "theirs", "ours"),
    [
        (mla(8), {"block_size": 64}, {"block_size": 48}),
        (gqa(4, 8, 128, "bfloat16"), {"block_size": 128}, {"block_size": 256, "order": "hnd"}),
        (gqa(4, 8, 127, "bfloat16"), {"order": "lbhnpd"}, {"order": "hnd", "transpose_k": True}),
    ],
    ids=["mla", "nhd-to-hnd", "unaligned-and-transposed"],
)
def test_copies_large_enough_for_several_threads(kernel, parts, theirs, ours):
    rng, truth, n = random.Random(0), Truth(), 700
    source = Rank(rng, KVLayout.from_parts("m", parts, **theirs), n, kernel.device).fill(truth, n)
    destination = Rank(rng, KVLayout.from_parts("m", parts, **ours), n, kernel.device)
    wanted = destination.expect(truth, range(5, n), n)
    assert run(kernel, [source], destination, range(5, n), n) == wanted > 4 << 20
    assert destination.is_as_expected()


def test_opaque_pages_move_whole(kernel):
    plain = KVLayout.from_parts("m", gqa(), block_size=8, order="lbphnd")
    layout = replace(plain, planes=[replace(plane, opaque="amx") for plane in plain.planes])
    source, destination = (Rank(random.Random(seed), layout, 20, kernel.device) for seed in (1, 2))
    for tensor, expected in zip(source.cache.tensors, destination.expected, strict=True):
        tensor.random_(0, 256)
        pages = expected.reshape(tensor.shape)
        pages[destination.tables[0][1:]] = tensor.cpu().numpy()[source.tables[0][1:]]
    assert run(kernel, [source], destination, range(9, 19), 20) == 2 * layout.bytes_per_block
    assert destination.is_as_expected()
