from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from kvtransfer import Part, Sharding
from kvtransfer.errors import (
    CorruptDataError,
    IncompatibleLayoutsError,
    InvalidRequestError,
    LayoutError,
    ModelMismatchError,
)
from kvtransfer.plan import Copy, Planner, Runs, Selection, block_tables, check_tables
from tests.cells import gqa, mla, rank_layouts


def ranks(parts, block_size=16, order="nhd", **sharding):
    return rank_layouts(parts, Sharding(**sharding), block_size=block_size, order=order)


def opaque(layouts, name="amx"):
    return [replace(at, planes=[replace(p, opaque=name) for p in at.planes]) for at in layouts]


def bytes_by_source(sources, destinations, tokens=64):
    read = Counter()
    for destination in destinations:
        for move in Planner(sources, destination).plan(0, tokens):
            read[move.source] += move.nbytes
    return read


@pytest.mark.parametrize(
    ("theirs", "ours", "runs", "fragments_per_token", "fused"),
    [
        ({}, {}, 4, 1, True),
        ({"block_size": 64}, {"block_size": 32}, 2, 1, True),
        ({"block_size": 17}, {}, 7, 1, True),
        ({"order": "hnd"}, {"order": "hnd"}, 4, 4, True),
        ({}, {"order": "hnd"}, 4, 4, False),
        ({}, {"tp": 2}, 4, 1, False),
        ({"tp": 2, "dcp": 2}, {"tp": 2, "dcp": 2}, 2, 1, True),
        ({}, {"tp": 2, "dcp": 2}, 32, 1, True),
    ],
)
def test_contiguous_axes_are_merged(theirs, ours, runs, fragments_per_token, fused):
    parts = gqa(layers=80, heads=4)
    [move] = Planner(ranks(parts, **theirs), ranks(parts, **ours)[0]).plan(0, 64)
    where = np.zeros(160, np.int64), [np.arange(64)]
    ends = move.src.locate(move.runs, *where), move.dst.locate(move.runs, *where)
    loops = Copy(*ends, move.runs.counts, move.src.row).loops()
    assert (len(move.src), len(move.runs)) == (160, runs)
    assert (loops.outer.size * loops.inner.size, loops.fused) == (fragments_per_token, fused)


@pytest.mark.parametrize(("theirs", "ours"), [(8, 1), (8, 8), (2, 3), (4, 6), (8, 2)])
def test_replicated_reads_are_spread_evenly(theirs, ours):
    read = bytes_by_source(ranks(mla(24), tp=theirs), ranks(mla(24), tp=ours))
    assert read == dict.fromkeys(range(theirs), ours * 24 * 64 * 1152 // theirs)


def test_replicas_share_a_part_that_only_every_fourth_layer_has():
    parts = [replace(part, layer=4 * part.layer + 3) for part in mla(8)]
    read = bytes_by_source(ranks(parts, tp=4), ranks(parts))
    assert read == dict.fromkeys(range(4), 2 * 64 * 1152)


def test_equal_deployments_pair_off_rank_by_rank():
    layouts = ranks(mla(8), tp=4, pp=2)
    assert [list(bytes_by_source(layouts, [at])) for at in layouts] == [[i] for i in range(8)]


def test_more_ranks_than_heads_reads_each_head_once():
    read = bytes_by_source(ranks(gqa(4, heads=2), tp=8), ranks(gqa(4, heads=2)))
    assert read == dict.fromkeys(range(8), 4 * 2 * 64 * 2 * 32 // 8)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({"chunk": 8}, {}, "declare the same chunk"),
        ({"chunk": 8}, {"chunk": 3}, "declare the same chunk"),
        ({"chunk": 8}, {"window": 4}, "declare the same chunk"),
        ({"window": 8}, {"chunk": 16}, "declare the same window"),
        ({"compression": 4}, {}, "4 tokens at the source and 1 at the destination"),
    ],
)
def test_a_source_that_keeps_other_rows_is_refused(theirs, ours, message):
    sources, [destination] = (ranks([replace(p, **at) for p in gqa()]) for at in (theirs, ours))
    with pytest.raises(IncompatibleLayoutsError, match=message):
        Planner(sources, destination)


@pytest.mark.parametrize("theirs", [None, 64, 128])
def test_only_the_live_chunk_moves(theirs):
    sources, ours = (ranks([replace(p, chunk=size) for p in gqa()]) for size in (theirs, 64))
    [move] = Planner(sources, ours[0]).plan(0, 1000)
    assert (move.runs.starts[0], move.runs.rows) == (960, 40)


def test_compressed_rows_are_not_dealt_out():
    parts = [replace(part, compression=4) for part in mla()]
    with pytest.raises(LayoutError, match="use a dcp of 1"):
        ranks(parts, tp=2, dcp=2)
    with pytest.raises(LayoutError, match="only one of"):
        ranks([replace(part, window=8) for part in parts])


def test_only_the_live_window_moves():
    layouts = ranks(gqa(window=10))
    [move] = Planner(layouts, layouts[0]).plan(0, 1000)
    assert (move.runs.starts[0], move.runs.rows) == (991, 9)


@pytest.mark.parametrize(
    ("sources", "destination", "message"),
    [
        (ranks(mla(4), tp=2, dcp=2, pp=2)[:2], ranks(mla(4)), "layer 2's latent.*pipeline stage"),
        (ranks(gqa(heads=4), tp=2)[:1], ranks(gqa(heads=4)), "holds head 2 of layer 0's k"),
        (ranks(mla(), tp=2, dcp=2)[:1], ranks(mla()), "DCP rank 1"),
        (ranks(mla()) + ranks(mla(), block_size=8), ranks(mla()), "disagree"),
        (ranks(gqa(channels=8)), ranks(gqa(channels=16)), "8 values per head .* 16"),
        (ranks(gqa(window=8)), ranks(gqa()), "window of 8 .* needs all"),
        (ranks(gqa(window=8)), ranks(gqa(window=9)), "window of 8 .* needs 9"),
        (ranks([Part(0, "k", 2, 8, "float32", state=True)]), ranks(gqa(1)), "one side only"),
        (ranks(gqa()), ranks(gqa(dtype="bfloat16")), "float32 .* bfloat16 .* --allow-lossy"),
        (ranks(gqa(dtype="float16")), ranks(gqa(dtype="bfloat16")), "--allow-lossy"),
        (ranks(gqa(dtype="uint8")), ranks(gqa()), "cannot be converted"),
        (opaque(ranks(gqa())), ranks(gqa()), "page order is amx .* plain"),
        (opaque(ranks(mla())), ranks(gqa()), "layer 0 is amx at the source and float32 at"),
        (opaque(ranks(gqa())), opaque(ranks(gqa()), "other"), "page order is amx .* other"),
        (opaque(ranks(gqa(), 128)), opaque(ranks(gqa(), 256)), "block_size is 128 .* 256"),
        (opaque(ranks(gqa())), opaque(ranks(gqa(), tp=2)), "same tp"),
        (opaque(ranks(gqa(dtype="bfloat16"))), opaque(ranks(gqa())), "cannot be converted"),
    ],
)
def test_incompatible_pairs_are_refused_with_the_cause(sources, destination, message):
    with pytest.raises(IncompatibleLayoutsError, match=message):
        Planner(sources, destination[0])


def test_a_drafter_within_the_checkpoint_is_named_when_its_layer_is_missing():
    with pytest.raises(IncompatibleLayoutsError, match="the destination has the drafter mtp"):
        Planner(ranks(mla(1)), replace(ranks(mla(2))[0], config={"drafter": "mtp"}))


def test_another_model_is_refused():
    with pytest.raises(ModelMismatchError, match="model 'm', not 'other'; load"):
        Planner(ranks(mla()), replace(ranks(mla())[0], model="other"))


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([0, 1], "need 3 blocks of 16, but the block table has 2"),
        ([0, 1, 8], "block 8 is outside the pool of 8"),
        ([0, -1, 2], "block -1 is outside"),
        ([3, 1, 3], "block 3 is twice"),
        ([0.0, 1.0, 2.0], "integers"),
        ([[0, 1, 2], [3, 4, 5]], "1 groups, but 2"),
    ],
)
def test_bad_block_tables_are_refused(blocks, message):
    with pytest.raises(InvalidRequestError, match=message):
        block_tables(ranks(mla())[0], [8], blocks, range(40), 40)


def test_blocks_that_left_the_window_may_be_anything_and_are_never_used():
    [table] = block_tables(ranks(gqa(window=10))[0], [8], [0, 0, -1, 5, 6], range(70), 69)
    assert table.tolist() == [-1, -1, -1, 5, 6]


@pytest.mark.parametrize("table", [[0, 8], [0, -2], [0], [0, 1, 2]])
def test_a_sources_tables_must_fit_its_pool(table):
    with pytest.raises(CorruptDataError):
        check_tables(ranks(mla())[0], [8], [np.array(table)], 20)


@pytest.mark.parametrize(
    ("start", "count"), [(-2, 1), (1, 1), (0, 0), (0, 17), (30, 2), (38, 2), (40, 1), (0, 1 << 62)]
)
def test_a_peers_runs_must_stay_inside_the_filled_blocks(start, count):
    selection = Selection.of(ranks(mla(), tp=2, dcp=2)[0], [0], range(1))
    selection.check(Runs(np.array([0, 32]), np.array([16, 4])), tokens=40)
    with pytest.raises(InvalidRequestError, match="outside"):
        selection.check(Runs(np.array([0, start]), np.array([16, count])), tokens=40)


@pytest.mark.parametrize(
    ("planes", "heads"), [([], range(1)), ([4], range(1)), ([-1], range(1)), ([0], range(1, 3))]
)
def test_a_peers_selection_must_stay_inside_the_layout(planes, heads):
    with pytest.raises(InvalidRequestError):
        Selection.of(ranks(gqa())[0], planes, heads)
