"""Attention at real models' widths, against a float64 softmax over the whole context."""

import random
from dataclasses import dataclass

import pytest
import torch

from kvtransfer_services.engine.attention import Batch, Pattern, Sparsity, attend, pieces
from kvtransfer_services.engine.request import Request, Span
from tests.checkpoints import FAMILIES, random_prompt, write_checkpoint
from tests.engine.driving import generate, greedy


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    channels: int
    rank: int | None = None
    pattern: Pattern = Pattern(0.1)  # noqa: RUF009

    def sees(self, head, query, key):
        window, sparse = self.pattern.window, self.pattern.sparsity
        seen = (key <= query) & (query - key < (window or 1 << 30))
        if sparse:
            query, key = query // sparse.block, key // sparse.block
            distant = (key + head * sparse.head_step + 1) % sparse.stride == 0
            seen &= (query - key < sparse.local) | distant
        return seen


SHAPES = {
    "smollm2": Shape(9, 3, 64),
    "llama": Shape(8, 2, 128),
    "mistral": Shape(8, 2, 128, pattern=Pattern(0.1, window=100)),
    "phi3-small": Shape(8, 2, 128, pattern=Pattern(0.1, sparsity=Sparsity(64, 2, 8, 1))),
    "mla": Shape(20, 1, 576, rank=512),
    "mla-expanded": Shape(4, 4, 192, rank=128),
}
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def check(shape, ranges, dtype, device, block=16):
    """Attend spans over scattered blocks. Every slot that holds no token is NaN."""
    generator, spans = torch.Generator().manual_seed(0), []
    blocks = sum(-(-stop // block) for _, stop in ranges) + 3
    free = random.Random(0).sample(range(blocks), blocks)
    pool = torch.full((2, blocks * block, shape.kv_heads, shape.channels), torch.nan, dtype=dtype)
    queries, expected = [], []
    for start, stop in ranges:
        table = [free.pop() for _ in range(-(-stop // block))]
        spans.append(Span(Request([0] * stop, blocks=table), start, stop))
        kv = torch.randn(2, stop, *pool.shape[2:], generator=generator).to(dtype)
        pool[:, [table[at // block] * block + at % block for at in range(stop)]] = kv
        rows = torch.randn(stop - start, shape.heads, shape.channels, generator=generator)
        queries.append(rows.to(dtype).to(device))
        expected.append(dense(shape, queries[-1].double(), *kv.to(device).double()))
    (keys, values), queries = pool.to(device), torch.cat(queries)
    if shape.rank:  # Only the absorbed form, with its one KV head, keeps its values in its keys.
        values = shape.rank if shape.kv_heads == 1 else keys[..., : shape.rank]
    actual = [
        attend(queries[segment.rows], keys, values, segment, shape.pattern)
        for segment in Batch(spans, {(0, "k"): keys}, block).segments
    ]
    error = (torch.cat(actual) - torch.cat(expected)).norm(dim=2) / torch.cat(expected).norm(dim=2)
    assert error.max() < TOLERANCE[dtype]


def dense(shape, queries, keys, values):
    positions, heads = torch.arange(len(keys), device=keys.device), []
    values = keys[..., : shape.rank] if shape.rank else values
    for head in range(shape.heads):
        kv_head = head * shape.kv_heads // shape.heads
        seen = shape.sees(head, positions[-len(queries) :, None], positions)
        scores = (queries[:, head] @ keys[:, kv_head].T * 0.1).masked_fill(~seen, -torch.inf)
        heads.append(scores.softmax(dim=1) @ values[:, kv_head])
    return torch.stack(heads, dim=1)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", [name for name in SHAPES if name != "mla-expanded"])
def test_decode_tokens_of_any_lengths(name, dtype, device):
    check(SHAPES[name], [(n - 1, n) for n in (4200, 2500, 700, 129, 64, 17, 1)], dtype, device)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", [name for name in SHAPES if name != "mla"])
def test_chunks_after_any_prefix(name, dtype, device):
    check(SHAPES[name], [(0, 150), (1, 3), (99, 300), (4099, 4140)], dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "mla-expanded"])
def test_whole_pieces_go_to_cudnn_and_the_rest_to_flash(name, monkeypatch):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("cuDNN is preferred from Hopper on")
    choose, chosen = pieces._kernel, []
    monkeypatch.setattr(
        pieces, "_kernel", lambda *a, **k: chosen.append(choose(*a, **k)) or chosen[-1]
    )
    check(SHAPES[name], [(2100, 3124)], torch.bfloat16, "cuda")
    assert chosen == ["cudnn", "flash", "cudnn"]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_more_than_a_piece_of_the_context_is_ever_gathered(family, start, tmp_path, monkeypatch):
    engine, gathered = start(write_checkpoint(family, tmp_path), max_num_batched_tokens=50), []
    monkeypatch.setattr(pieces, "PIECE_TOKENS", 64)
    sdpa = pieces.sdpa

    def spy(queries, keys, *rest):
        gathered.append(keys.shape[2])
        return sdpa(queries, keys, *rest)

    monkeypatch.setattr(pieces, "sdpa", spy)
    generate(engine, [random_prompt(400)], greedy(3))
    assert max(gathered) == (50 if family == "mistral" else 64)
