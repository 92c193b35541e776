from itertools import permutations

import pytest
import torch

from kvtransfer import Connector, KVLayout, PagedCache, Part
from kvtransfer.errors import ConfigError, InvalidRequestError, LayoutError
from tests.cells import gqa, mla


@pytest.mark.parametrize(("names", "declared"), [("k", "114,688"), ("kv", "229,376")])
def test_an_mla_tensor_declared_as_16_heads_of_56(names, declared):
    parts = [Part(0, name, 16, 56, "bfloat16") for name in names]
    tensor = torch.zeros(9, 64, 576, dtype=torch.bfloat16)
    with pytest.raises(LayoutError, match=f"{declared} bytes per block.* 73,728 bytes per block"):
        PagedCache(KVLayout.from_parts("m", parts, block_size=64), [tensor])
    assert PagedCache(KVLayout.from_parts("m", mla(1), block_size=64), [tensor]).blocks == 9


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.zeros(3, 2, 16, 8), "tokens 64 bytes apart.* 32 bytes apart"),
        (torch.zeros(3, 2, 16, 8).transpose(1, 2), "tokens 64 bytes apart.* 32 bytes apart"),
        (
            torch.zeros(3, 16, 2, 16, dtype=torch.float16),
            "float32, but its tensor is torch.float16",
        ),
        (torch.zeros(3, 2, 16, 2, 8)[:, 0], "1,024 bytes apart.* 2,048 bytes apart"),
        (torch.zeros(3, 32, 2, 8), "1,024 bytes per block.* 2,048 bytes per block"),
        (torch.zeros(3, 256)[:, :16, None].expand(3, 16, 16), "gaps"),
        (torch.zeros(4, 16, 2, 8), "tensor 1 has 4 blocks"),
        (torch.zeros(3, 16, 2, 8, device="meta"), "on meta"),
        (torch.zeros(768), r"\[blocks, ...\]"),
    ],
)
def test_tensors_that_contradict_their_layout(tensor, message):
    with pytest.raises(LayoutError, match=message):
        PagedCache(KVLayout.from_parts("m", gqa(1)), [torch.zeros(3, 16, 2, 8), tensor])


SIZES = {"l": 3, "p": 2, "n": 4, "h": 6, "d": 7}


def wrap(order, shape, dtype=torch.float32, declared_dtype="float32", **how):
    layout = KVLayout.from_parts(
        "m", gqa(3, 6, 7, declared_dtype), block_size=4, order=order, **how
    )
    return PagedCache(layout, [torch.zeros(5, *shape, dtype=dtype) for _ in layout.tensors])


@pytest.mark.parametrize("order", ["lpbnhd", "lpbhnd", "lbpnhd", "lbphnd", "lbnhpd", "blpnhd"])
def test_of_all_orders_of_its_axes_only_the_declared_one_is_taken(order):
    inner = order.partition("b")[2]
    for real in map("".join, permutations(inner)):
        shape = [SIZES[axis] for axis in real]
        if real == inner:
            assert wrap(order, shape).blocks == 5
        else:
            with pytest.raises(LayoutError, match=f"tokens .* apart|order {inner}.* is {real};"):
                wrap(order, shape)


def test_a_wrong_order_behind_merged_axes_or_fp8_in_bytes():
    with pytest.raises(LayoutError, match=r"order hnd, as \[6, 4, 7\].* as \[4, 42\], which is n"):
        wrap("hnd", [4, 42])
    with pytest.raises(LayoutError, match=r"order nhd.* which is hnd"):
        wrap("nhd", [6, 4, 7], torch.uint8, "fp8")


@pytest.mark.parametrize(
    ("order", "shape", "how"),
    [
        *[("nhd", shape, {}) for shape in ([168], [4, 42], [24, 7], [4, 2, 3, 7], [1, 4, 6, 7])],
        *[("hnd", shape, {}) for shape in ([6, 28], [24, 7], [12, 14], [7, 24])],
        ("nhd", [6, 4, 28], {"dtype": torch.uint8}),
        ("nhd", [192], {"align": 256}),
        ("hnd", [6, 4, 7], {"dtype": torch.uint8, "declared_dtype": "fp8", "transpose_k": True}),
    ],
)
def test_a_shape_that_proves_nothing_is_taken(order, shape, how):
    assert wrap(order, shape, **how).blocks == 5


@pytest.mark.parametrize(("blocks", "message"), [(0, "1 or more"), (1 << 40, "fewer blocks")])
def test_a_pool_that_cannot_exist(device, blocks, message):
    with pytest.raises(ConfigError, match=message):
        PagedCache.allocate(KVLayout.from_parts("m", gqa()), blocks, device)


def test_one_tensor_passed_for_every_plane():
    with pytest.raises(LayoutError, match="layer 0's k and layer 0's v overlap"):
        PagedCache(KVLayout.from_parts("m", gqa()), [torch.zeros(3, 16, 2, 8)] * 4)


def test_groups_that_share_memory_cannot_share_a_block(opened):
    parts = [Part(0, "k", 2, 8, "float32"), Part(1, "k", 2, 8, "float32", window=99)]
    cache = PagedCache(KVLayout.from_parts("m", parts), [torch.zeros(4, 16, 2, 8)] * 2)
    connector = opened(Connector(cache, listen="127.0.0.1:0"))
    ticket = connector.offer(range(32), [[0, 1], [2, 3]]).ticket
    for tables in ([0, 1], [[0, 1], [1, 2]]):
        with pytest.raises(InvalidRequestError, match="cannot both use block 1"):
            connector.pull(ticket, range(32), tables)


def test_a_scale_for_no_plane():
    with pytest.raises(LayoutError, match=r"\(0, 'K'\).* its parts are k, v"):
        KVLayout.from_parts("m", gqa(), scales={(0, "K"): 0.05})
