"""Joined copies against the per-cell reference, and how few fragments they leave."""

import ctypes
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvtransfer import KVLayout, PagedCache, Part, Sharding
from kvtransfer.kernels import kernel_for
from kvtransfer.plan import Joiner, Planner, batches, block_tables, joins
from tests.cells import ORDERS, Rank, Truth, gqa, mla, random_parts, random_ranks, rank_layouts


@pytest.fixture(scope="module")
def kernel(device):
    return kernel_for(torch.empty(0, device=device).device, threads=2)


def in_runs(rng, rank):
    """Draw its tables again, as an allocator leaves them: in runs that ascend or descend."""
    for table in rank.tables:
        free, runs = list(range(rank.cache.blocks)), []
        while free:
            run, free = free[: (length := rng.choice([1, 2, 5, 99]))], free[length:]
            runs.append(run[:: rng.choice([1, -1])])
        table[:] = [block for run in rng.sample(runs, len(runs)) for block in run][: len(table)]
    return rank


def random_pair(rng):
    """Mostly of one order and block size, since that is where much can be joined."""
    parts = random_parts(rng)
    if rng.random() < 0.3:
        return parts, random_ranks(rng, parts), random_ranks(rng, parts)
    orders = [*ORDERS, "blhnpd", "blnhpd", "bhlnpd", "bnhlpd"]
    uneven = len({(part.heads, part.channels) for part in parts if not part.side}) > 1
    how = {"order": rng.choice(orders[:-2] if uneven else orders)}
    how |= {"block_size": rng.choice([1, 2, 4, 16]), "align": rng.choice([1, 1, 1, 100])}
    if how["order"].endswith("pd") and parts[0].name == "k" and rng.random() < 0.3:
        parts = [replace(p, channels=p.channels + 5) if p.name == "v" else p for p in parts]
    how["transpose_k"] = not how["order"].endswith("pd") and rng.random() < 0.3
    tps = rng.choices([1, 1, 1, 2], k=2)
    return parts, *(rank_layouts(parts, Sharding(tp=tp), **how) for tp in tps)


def by_kernel(kernel, rng, copies):
    for batch in batches(copies, limit := rng.choice([1 << 30, 4096, 300])):
        assert sum(copy.nbytes for copy in batch) <= limit or len(batch[0].counts) == 1
        kernel.run(batch)


def by_fragments(kernel, rng, copies):
    """As one-sided reads do it."""
    for copy in copies:
        fragments = copy.fragments()
        assert (fragments.shape[1], fragments[2].sum()) == (copy.fragment_count, copy.nbytes)
        for src, dst, size in fragments.T.tolist():
            ctypes.memmove(dst, src, size)


@pytest.mark.parametrize("batch", range(2))
@pytest.mark.parametrize("run", [by_kernel, by_fragments])
def test_joined_copies_write_every_wanted_cell_once_and_nothing_else(kernel, run, batch):
    if run is by_fragments and kernel.device.type != "cpu":
        pytest.skip("memmove needs host memory")
    for seed in range(150 * batch, 150 * batch + 150):
        rng, truth = random.Random(seed), Truth(seed)
        parts, theirs, ours = random_pair(rng)
        offered = rng.choice([1, 16, 17, 33, rng.randint(1, 70)])
        stop = offered if any(part.state for part in parts) else offered - rng.randint(0, 1)
        start, layer = rng.choice([0, 0, rng.randint(0, stop)]), rng.choice([0, 0, 1, 2])
        sources = [in_runs(rng, Rank(rng, at, offered, kernel.device)) for at in theirs]
        target = in_runs(rng, Rank(rng, rng.choice(ours), offered, kernel.device))
        wanted, planner = (
            target.expect(truth, range(start, stop), stop),
            Planner(theirs, target.layout),
        )
        tables = block_tables(
            target.layout, target.cache.pools, target.tables, range(start, stop), stop
        )
        for number, source in enumerate(sources):
            joiner = Joiner(source.fill(truth, offered).cache.addresses, target.cache.addresses)
            for layers in (range(layer), range(layer, 99)):  # As a watermark would give them.
                moves = [m for m in planner.plan(start, stop, None, layers) if m.source == number]
                joined = joiner.join(moves, [np.array(each) for each in source.tables], tables)
                copies = [copy for _, copies in joined for copy in copies]
                run(kernel, rng, copies)
                wanted -= sum(copy.nbytes for copy in copies)
        assert target.is_as_expected() and wanted == 0, f"seed {seed}"


UP, DOWN = list(range(8)), list(range(7, -1, -1))
INDEXED = [
    *mla(3),
    *(Part(n, "indexer", 1, 128, "float8_e4m3fn", side="indexer") for n in range(3)),
    *(Part(n, "indexer_scale", 1, 1, "float32", side="indexer") for n in range(3)),
]


def copies_of(caches, theirs, ours, stop=128, joiner=None):
    moves = Planner([caches[0].layout], caches[1].layout).plan(0, stop)
    joiner = joiner or Joiner(*(cache.addresses for cache in caches))
    joined = joiner.join(moves, [np.array(theirs)], [np.array(ours)])
    return [copy for _, copies in joined for copy in copies]


def pools(parts, **how):
    return [PagedCache.allocate(KVLayout.from_parts("m", parts, **how), 8) for _ in range(2)]


def fragments(copies):
    return sum(copy.fragment_count for copy in copies)


@pytest.mark.parametrize(
    ("parts", "how", "per_block"),
    [
        (gqa(3), {"order": "nhd"}, 6),
        (gqa(3), {"order": "hnd", "transpose_k": True}, 6),
        (gqa(3), {"order": "lbnhpd"}, 3),
        (gqa(3), {"order": "lbhnpd"}, 3),
        (gqa(3), {"order": "lbphnd"}, 3),
        (gqa(3), {"order": "blhnpd"}, 1),
        (gqa(3), {"order": "bhlnpd"}, 1),
        (INDEXED, {}, 6),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_like_pools_take_one_fragment_for_each_tensor_and_run_of_blocks(parts, how, per_block):
    caches = pools(parts, **how)
    assert fragments(copies_of(caches, UP, UP)) == per_block
    assert fragments(copies_of(caches, DOWN, DOWN)) == per_block
    assert fragments(copies_of(caches, UP, UP[4:] + UP[:4])) == 2 * per_block
    assert fragments(copies_of(caches, UP, DOWN)) == 8 * per_block


@pytest.mark.parametrize(("order", "count"), [("lbnhpd", 3), ("lbhnpd", 3 + 3 * 2)])
def test_a_last_block_in_part_joins_the_others_where_its_tokens_are_outermost(order, count):
    assert fragments(copies_of(pools(gqa(3), order=order), UP, UP, stop=127)) == count


def test_layers_that_are_declared_as_tensors_of_their_own_join_where_they_interleave():
    """As vLLM gives a block-outer cache. Tensors that only follow one another stay apart."""
    plain = KVLayout.from_parts("m", gqa(3), order="lbnhpd")
    page = plain.planes[0].strides.block
    planes = [replace(p, strides=p.strides._replace(block=3 * page)) for p in plain.planes]
    layout, memory = replace(plain, planes=planes), torch.zeros(2, 8, 3, page, dtype=torch.uint8)
    assert fragments(copies_of([PagedCache(layout, m.unbind(1)) for m in memory], UP, UP)) == 1
    single = [PagedCache(plain, m[0, :, None].unbind(0)) for m in memory]
    assert fragments(copies_of(single, [0], [0], stop=16)) == 3


def test_opaque_pages_join_too():
    caches = pools(gqa(3), order="lbphnd")
    planes = [replace(plane, opaque="amx") for plane in caches[0].layout.planes]
    caches = [PagedCache(replace(each.layout, planes=planes), each.tensors) for each in caches]
    assert fragments(copies_of(caches, DOWN, DOWN, stop=120)) == 3


def test_the_joins_are_compiled_once_for_a_pair_of_pools(monkeypatch):
    compiled, compile_, caches = [], joins._compile, pools(gqa(3), order="lbnhpd")
    monkeypatch.setattr(joins, "_compile", lambda *given: compiled.append(1) or compile_(*given))
    joiner = Joiner(*(cache.addresses for cache in caches))
    for tables, stop in [(UP, 128), (DOWN, 50), (UP, 7)]:
        assert copies_of(caches, tables, UP, stop, joiner)
    assert len(compiled) == 1
