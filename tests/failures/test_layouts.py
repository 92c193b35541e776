"""Pairs of layouts that have given other systems gibberish, against the per-cell reference."""

import random

import pytest
import torch

from kvtransfer import Connector, PagedCache, Readers, Sharding, Ticket
from tests.cells import Rank, Truth, gqa, rank_layouts
from tests.kernels.test_convert import from_fp8


def ranks(parts, tp=1, **how):
    return rank_layouts(parts, Sharding(tp=tp), **how)


@pytest.fixture
def move(opened, device):
    def move(theirs, ours, tokens=50):
        rng, truth, readers = random.Random(0), Truth(), Readers.new(len(ours))
        sources = [Rank(rng, layout, tokens, device).fill(truth, tokens) for layout in theirs]
        serving = [opened(Connector(each.cache, listen="127.0.0.1:0")) for each in sources]
        offers = [a.offer(range(tokens), b.tables) for a, b in zip(serving, sources, strict=True)]
        ticket = Ticket.merge(offer.ticket for offer in offers)
        for rank, layout in enumerate(ours):
            to = Rank(rng, layout, tokens, device)
            reader = opened(Connector(to.cache, transport="zmq"))
            receipt = reader.pull(
                ticket, range(tokens), to.tables, readers=readers, rank=rank
            ).result()
            assert (receipt.transport, receipt.bytes) == (
                "zmq",
                to.expect(truth, range(tokens), tokens),
            )
            assert to.is_as_expected()
        assert {offer.wait(30) for offer in offers} == {"released"}

    return move


@pytest.mark.parametrize("way", [1, -1], ids=["there", "back"])
class TestEitherWay:
    def test_nhd_to_hnd_with_another_tp(self, move, way):
        move(*[ranks(gqa(heads=4), 2, order="nhd"), ranks(gqa(heads=4), 4, order="hnd")][::way])

    def test_k_and_v_packed_per_token_on_one_side_only(self, move, way):
        move(*[ranks(gqa(), order="lbnhpd"), ranks(gqa(), order="nhd")][::way])

    def test_more_tp_ranks_than_kv_heads(self, move, way):
        move(*[ranks(gqa(heads=2), 4), ranks(gqa(heads=2), 2)][::way])

    def test_blocks_of_128_to_256_with_k_transposed_in_the_page(self, move, way):
        sides = [
            ranks(gqa(), block_size=size, order="hnd", transpose_k=True) for size in (128, 256)
        ]
        move(*sides[::way], tokens=300)


def test_bf16_to_fp8_lands_at_the_destinations_own_page_size(opened, device):
    theirs, ours = (
        PagedCache.allocate(ranks(gqa(dtype=dtype))[0], 6, device) for dtype in ("bfloat16", "fp8")
    )
    codes = torch.randint(1, 127, (len(theirs.layout.planes), 6, 16, 2, 8), dtype=torch.uint8)
    for key, each in zip(theirs.layout.index, codes, strict=True):
        theirs.view(*key).copy_(from_fp8(each))
    offer = opened(Connector(theirs, listen="127.0.0.1:0")).offer(range(32), [5, 2])
    receipt = (
        opened(Connector(ours, allow_lossy=True)).pull(offer.ticket, range(32), [1, 4]).result()
    )
    assert receipt.converted and offer.wait(30) == "released"
    expected = torch.zeros_like(codes)
    expected[:, [1, 4]] = codes[:, [5, 2]]
    for key, each in zip(ours.layout.index, expected, strict=True):
        assert torch.equal(ours.view(*key).view(torch.uint8).cpu(), each)
