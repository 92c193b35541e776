"""Conversion on arrival, through real pulls. The fp8 reference is a table, and no cast."""

import itertools
import math

import pytest
import torch

from kvtransfer import Connector, KVLayout, PagedCache, Sharding
from kvtransfer.errors import IncompatibleLayoutsError
from tests.cells import gqa, mla

FLOATS = ["float32", "bfloat16", "float16"]
E4M3 = torch.tensor(
    [(m / 8 if e == 0 else 1 + m / 8) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)]
)[:127]


def from_fp8(codes):
    return E4M3[(codes & 127).long()] * torch.where(codes > 127, -1, 1)


def assert_nearest_fp8(codes, values):
    values = values.clamp(-448, 448)
    best = (values.abs()[..., None] - E4M3).abs().amin(-1)
    assert torch.equal((from_fp8(codes) - values).abs(), best)


def pool(parts, device, tokens=48, **how):
    layout = KVLayout.from_parts("m", parts, **how)
    return PagedCache.allocate(layout, math.ceil(tokens / layout.groups[0].block_size), device)


def rows(cache, layer, part):
    return cache.view(layer, part).flatten(0, 1).cpu()


@pytest.fixture
def transfer(transport):
    def run(source, destination, tokens=48, **options):
        with (
            Connector(source, listen="127.0.0.1:0") as serving,
            Connector(destination, transport=transport, **options) as reading,
        ):
            ticket = serving.offer(range(tokens), range(source.blocks)).ticket
            receipt = reading.pull(ticket, range(tokens), range(destination.blocks)).result()
        assert receipt.transport == transport
        return receipt

    return run


def randomised(cache):
    torch.manual_seed(0)
    for plane in cache.layout.planes:
        cache.view(*plane.key).normal_(std=3)
    return cache


@pytest.mark.parametrize(("theirs", "ours"), list(itertools.permutations(FLOATS, 2)))
def test_between_floats_while_resharding(device, transfer, theirs, ours):
    source = randomised(pool(gqa(heads=4, dtype=theirs), device))
    how = {"block_size": 12, "order": "hnd", "sharding": Sharding(tp=2), "rank": 1}
    destination = pool(gqa(heads=4, dtype=ours), device, **how)
    if ours != "float32":
        with pytest.raises(IncompatibleLayoutsError, match="--allow-lossy"):
            transfer(source, destination)
        assert not any(tensor.any() for tensor in destination.tensors)
    receipt = transfer(source, destination, allow_lossy=ours != "float32")
    assert receipt.bytes == source.layout.bytes_per_block * 3 // 2
    for key in source.layout.index:
        expected = rows(source, *key)[:, 2:].double().to(getattr(torch, ours))
        assert torch.equal(rows(destination, *key), expected)


def test_a_value_out_of_range_saturates(device, transfer):
    source, destination = pool(gqa(dtype="bfloat16"), device), pool(gqa(dtype="float16"), device)
    source.view(0, "k").fill_(-1e30)
    transfer(source, destination, allow_lossy=True)
    assert rows(destination, 0, "k").unique().tolist() == [-65504]


def test_to_fp8_with_a_scale_per_tensor_and_back(device, transfer):
    scales = {(0, "k"): 1 / 128, (0, "v"): 0.25, (1, "k"): 2.0, (1, "v"): 1.0}
    source, back = randomised(pool(gqa(dtype="bfloat16"), device)), pool(gqa(dtype="bf16"), device)
    small = pool(gqa(dtype="fp8"), device, block_size=8, scales=scales)
    with pytest.raises(IncompatibleLayoutsError, match="--allow-lossy"):
        transfer(source, small)
    transfer(source, small, allow_lossy=True)
    transfer(small, back)
    for key, scale in scales.items():
        codes = rows(small, *key).view(torch.uint8)
        assert_nearest_fp8(codes, rows(source, *key).float() / scale)
        assert torch.equal(rows(back, *key).float(), from_fp8(codes) * scale)


def test_fp8_under_another_scale_is_never_copied_as_it_is(device, transfer):
    source = pool(gqa(1, dtype="fp8"), device, scales={(0, "k"): 0.5})
    destination = pool(gqa(1, dtype="fp8"), device)
    for tensor in source.tensors:
        tensor.fill_(0x48)  # 4.0
    with pytest.raises(IncompatibleLayoutsError, match=r"with scale 0\.5"):
        transfer(source, destination)
    transfer(source, destination, allow_lossy=True)
    assert [rows(destination, 0, part).float().unique().item() for part in "kv"] == [2, 4]


def test_to_deepseeks_656_byte_rows_and_back(device, transfer):
    tokens = 4000  # Several chunks.
    source, back = randomised(pool(mla(), device, tokens)), pool(mla(), device, tokens)
    source.view(1, "latent")[0, 0] = 0
    small = pool(mla(channels=656, dtype="fp8_ds_mla"), device, tokens, block_size=50)
    transfer(source, small, tokens, allow_lossy=True)
    assert transfer(small, back, tokens).bytes == 2 * tokens * 656
    for layer in range(2):
        values, row, again = (rows(at, layer, "latent")[:, 0] for at in (source, small, back))
        tiles, codes = values[:, :512].float().view(-1, 4, 128), row[:, :512].view(-1, 4, 128)
        scales = row[:, 512:528].view(torch.float32)[..., None]
        least = (tiles.double().abs().amax(-1, True) / 448).clamp_min(2.0**-126)
        assert torch.equal(scales.double(), least.log2().ceil().exp2())
        assert_nearest_fp8(codes[::40], (tiles / scales)[::40])
        assert torch.equal(row[:, 528:].view(torch.bfloat16), values[:, 512:])
        assert torch.equal(again[:, :512], (from_fp8(codes) * scales).flatten(1).bfloat16())
        assert torch.equal(again[:, 512:], values[:, 512:])
