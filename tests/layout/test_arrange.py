from dataclasses import replace

import pytest
import torch

from kvtransfer import Group, KVLayout, PagedCache, Sharding
from kvtransfer.errors import LayoutError
from kvtransfer.rpc.codec import layout_from_proto, layout_to_proto
from tests.cells import gqa, mla, rank_layouts

SIZES = {"l": 3, "p": 2, "b": 5, "n": 4, "h": 6, "d": 7}
PARTS = gqa(SIZES["l"], SIZES["h"], SIZES["d"])


@pytest.mark.parametrize("order", ["lpbnhd", "lpbhnd", "lbpnhd", "lbhnpd", "blpnhd", "bhlnpd"])
def test_an_order_is_that_of_a_torch_tensor_with_those_axes(order):
    whole = torch.randn([SIZES[axis] for axis in order])
    tensors = whole.reshape(-1, *whole.shape[order.index("b") :]).unbind()
    cache = PagedCache(KVLayout.from_parts("m", PARTS, block_size=4, order=order), tensors)
    logical = whole.permute([order.index(axis) for axis in "lpbnhd"])
    for layer in range(3):
        assert torch.equal(cache.view(layer, "k"), logical[layer, 0])
        assert torch.equal(cache.view(layer, "v"), logical[layer, 1])


def test_transposed_keys_and_padded_pages():
    how = {"block_size": 4, "order": "lbphnd", "transpose_k": True, "align": 1024}
    layout = KVLayout.from_parts("m", PARTS[:2], **how)
    pool = torch.randn(5, 512)
    cache = PagedCache(layout, [pool[:, :336]])
    assert torch.equal(cache.view(0, "k"), pool[:, :168].view(5, 6, 7, 4).permute(0, 3, 1, 2))
    assert torch.equal(cache.view(0, "v"), pool[:, 168:336].view(5, 6, 4, 7).transpose(1, 2))
    assert layout_from_proto(layout_to_proto(layout)) == layout


@pytest.mark.parametrize(
    ("sharding", "heads"),
    [
        (Sharding(tp=3), [(0, 1), (1, 2), (2, 4)]),
        (Sharding(tp=8), [(h, h + 1) for h in (0, 0, 1, 1, 2, 2, 3, 3)]),
        (Sharding(tp=4, dcp=2), [(0, 2), (0, 2), (2, 4), (2, 4)]),
    ],
)
def test_heads_by_rank(sharding, heads):
    layouts = rank_layouts(gqa(heads=4), sharding)
    assert [at.planes[0].heads for at in layouts] == [range(*span) for span in heads]


@pytest.mark.parametrize(("pp", "sizes"), [(4, [15, 15, 16, 15]), ((1, 59, 1), [1, 59, 1])])
def test_layers_by_stage(pp, sizes):
    stages = [
        KVLayout.from_parts("m", mla(61), sharding=Sharding(pp=pp), rank=rank).planes
        for rank in range(len(sizes))
    ]
    assert [len(stage) for stage in stages] == sizes
    assert [plane.layer for stage in stages for plane in stage] == list(range(61))


def changed(**changes):
    layout = KVLayout.from_parts("m", gqa(1))
    return replace(layout, planes=[layout.planes[0], replace(layout.planes[1], **changes)])


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Sharding(tp=4, dcp=3), "tp 4 is not a multiple of dcp 3"),
        (lambda: Sharding(tp=0), "1 or more"),
        (lambda: KVLayout.from_parts("m", mla(2), sharding=Sharding(pp=3)), "pp 3 .* 2 layers"),
        (lambda: KVLayout.from_parts("m", mla(), rank=1), "rank 1 is not among"),
        (lambda: KVLayout.from_parts("m", mla(), order="ndh"), "order 'ndh'"),
        (lambda: KVLayout.from_parts("m", mla(), block_size=0), "block_size is 0"),
        (lambda: KVLayout.from_parts("m", mla(dtype="int3")), "dtype int3"),
        (lambda: Group(16, state=True), "block_size 1"),
        (lambda: changed(offset=4), "ends at byte 1,028"),
        (lambda: changed(strides=(1024, 32, 32, 4)), "strides .* overlap"),
        (lambda: changed(tensor=0), "layer 0's k and layer 0's v overlap"),
        (lambda: changed(tensor=5), "without gaps"),
        (lambda: changed(part="k"), "its own layer and part"),
        (lambda: changed(group=1), "group 1"),
    ],
)
def test_a_contradictory_layout_is_refused(declare, message):
    with pytest.raises(LayoutError, match=message):
        declare()
