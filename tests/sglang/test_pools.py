"""SGLang's own pools, written by its own methods, and moved between real connectors.

A pool that was pulled into must equal, byte for byte, one that SGLang wrote in the same places.
"""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.configs import mamba_utils
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs

from kvtransfer import Connector, Readers, Ticket
from kvtransfer.errors import IncompatibleLayoutsError, UnsupportedModelError
from kvtransfer.integrations.sglang.pools import Rank, describe

pytestmark = pytest.mark.sglang

SIZE, TOKENS, HEADS, LAYERS, WINDOW = 512, 150, 4, 3, 40
FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMMON = {"device": DEVICE, "enable_memory_saver": False}


@pytest.fixture(scope="module", autouse=True)
def context(llama):
    publish(ServerArgs(model_path=llama, device=DEVICE), role="scheduler")


def truth(name, *shape):
    seed = random.Random(name).getrandbits(32)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, BF16)


def shard(whole, tp, rank, dim=1):
    shards = min(tp, whole.shape[dim])
    return whole.chunk(shards, dim)[rank * shards // tp].contiguous()


def places(page, seed, first=1):
    """A random table, and the row of each token. Page 0 is SGLang's padding."""
    table = random.Random(seed).sample(range(first, first + SIZE // 2 // page), -(-TOKENS // page))
    tokens = torch.arange(TOKENS)
    return table, (torch.tensor(table)[tokens // page] * page + tokens % page).to(DEVICE)


def move(opened, sources, destinations):
    """Each is a list of its ranks' descriptions and tables."""
    prompt, readers = range(TOKENS), Readers.new(len(destinations))
    offers = [
        opened(Connector(pools.cache("m", {}), listen="127.0.0.1:0")).offer(prompt, tables)
        for pools, tables in sources
    ]
    ticket = Ticket.merge([offer.ticket for offer in offers])
    for rank, (pools, tables) in enumerate(destinations):
        connector = opened(Connector(pools.cache("m", {})))
        connector.pull(ticket, prompt, tables, readers=readers, rank=rank).result(60)


def check(opened, source, destination):
    """Each has a TP size, and builds a rank whose pool is written or empty."""

    def ranks(build, seed, written):
        return [build(rank, seed, written) for rank in range(build.keywords["tp"])]

    pulled = ranks(destination, "to", False)
    move(opened, ranks(source, "from", True), pulled)
    for (ours, _), (theirs, _) in zip(pulled, ranks(destination, "to", True), strict=True):
        assert all(tensor.any() for tensor in theirs.tensors)
        assert all(map(torch.equal, ours.tensors, theirs.tensors))


def write_kv(pool, layer, rows, tp, rank, scales=(None, None), tokens=slice(None)):
    parts = (shard(truth(f"{part}{layer}", TOKENS, HEADS, 64)[tokens], tp, rank) for part in "kv")
    pool.set_kv_buffer(SimpleNamespace(layer_id=layer), rows, *parts, *scales)


def mha(rank, seed, written, *, tp, page, order="nhd", dtype=BF16, scales=(1.0, 1.0)):
    shape = max(HEADS // tp, 1), 64, LAYERS
    pool = memory_pool.MHATokenToKVPool(SIZE, page, dtype, *shape, **COMMON, kv_cache_layout=order)
    table, rows = places(page, seed)
    for layer in range(LAYERS * written):
        write_kv(pool, layer, rows, tp, rank, scales)
    config = {"num_key_value_heads": HEADS}
    described = Rank(tp, rank, config, HEADS, scale=lambda _, part: scales[part == "v"])
    return describe(pool, None, described), [table]


@pytest.mark.parametrize("encoding", [{}, {"dtype": FP8, "scales": (0.5, 0.03)}], ids=["", "fp8"])
@pytest.mark.parametrize(
    ("source", "destination"),
    [
        ({"tp": 1, "page": 1}, {"tp": 2, "page": 16, "order": "hnd"}),
        ({"tp": 4, "page": 64, "order": "hnd"}, {"tp": 2, "page": 1}),
        ({"tp": 8, "page": 16}, {"tp": 1, "page": 4}),
    ],
    ids=["split", "merged", "replicated"],
)
def test_mha_moves_between_orders_pages_and_tp(opened, source, destination, encoding):
    check(opened, partial(mha, **source, **encoding), partial(mha, **destination, **encoding))


def test_fp8_under_other_scales_is_refused(opened):
    fp8 = partial(mha, tp=1, page=16, dtype=FP8)
    with pytest.raises(IncompatibleLayoutsError, match="scale"):
        check(opened, partial(fp8, scales=(0.5, 1.0)), fp8)


def mla(rank, seed, written, *, tp, page, dtype):
    pool = memory_pool.MLATokenToKVPool(SIZE, page, dtype, 512, 64, LAYERS, **COMMON)
    table, rows = places(page, seed)
    for layer in range(LAYERS * written):
        latent = truth(layer, TOKENS, 1, 576)
        pool.set_kv_buffer(SimpleNamespace(layer_id=layer), rows, latent, None)
    return describe(pool, None, Rank(tp, rank, {}, 1)), [table]


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_a_latent_moves_between_pages_and_tp(opened, dtype):
    check(opened, partial(mla, tp=2, page=1, dtype=dtype), partial(mla, tp=4, page=64, dtype=dtype))


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 576), (FP8, 576), (FP8, 656)])
def test_the_sparse_indexer_moves_as_sglang_itself_moves_tokens(opened, dtype, width):
    """Its kernels write it, so it starts as noise. The last page is part full."""
    shape = SIZE, 64, 512, dtype, 64, LAYERS, DEVICE, 128, False, width
    skips = {"skip_topk_layers": [False, True, False]}
    source, destination = (memory_pool.DSATokenToKVPool(*shape, **skips) for _ in range(2))
    (table, rows), (to_table, to_rows) = places(64, "from"), places(64, "to", first=5)
    given, pulled = (describe(pool, None, Rank(1, 0, {}, 1)) for pool in (source, destination))
    for tensor in given.tensors:
        tensor[:5].random_(1, 256)
    move(opened, [(given, [table])], [(pulled, [to_table])])
    source.move_kv_cache(to_rows, rows)
    assert len(pulled.tensors) == LAYERS + 2
    for ours, theirs in zip(pulled.tensors, given.tensors, strict=True):
        assert ours[5:].any() and torch.equal(ours[5:], theirs[5:])


def windowed(rank, seed, written, *, tp, page):
    pool = SWAKVPool(SIZE, SIZE, page, BF16, HEADS // tp, 64, [0, 2], [1], **COMMON)
    (table, rows), (window_table, window_rows) = places(page, seed), places(page, f"{seed} window")
    for layer in range(LAYERS * written):
        kept = slice(None if layer == 1 else TOKENS - WINDOW, None)
        where = memory_pool.KVWriteLoc(rows[kept], window_locs={"swa": window_rows[kept]})
        write_kv(pool, layer, where, tp, rank, (1.0, 1.0), kept)
    described = Rank(tp, rank, {"num_key_value_heads": HEADS}, HEADS, window=WINDOW)
    return describe(pool, None, described), [table, window_table]


def test_a_window_moves_only_what_the_next_token_attends_to(opened):
    check(opened, partial(windowed, tp=2, page=1), partial(windowed, tp=1, page=16))


def _mamba2(tp, groups, pieces=None):
    sizes = {"intermediate_size": 128, "num_heads": 8, "head_dim": 16, "state_size": 32}
    more = {"n_groups": groups, "conv_kernel": 4, "conv_shard_groups": pieces}
    return mamba_utils.Mamba2StateShape.create(tp_world_size=tp, **sizes, **more)


_STATES = {
    "mamba2": (partial(_mamba2, groups=4), [(8, 16), (4, 32), (4, 32)]),
    "mamba2 with one group": (partial(_mamba2, groups=1), [(8, 16), (1, 32), (1, 32)]),
    "gdn": (partial(_mamba2, groups=4, pieces=[128, 128, 128]), [(4, 32), (4, 32), (8, 16)]),
    "kda": (
        lambda tp: mamba_utils.KimiLinearStateShape.create(
            tp_world_size=tp, num_heads=8, head_dim=16
        ),
        [(8, 16)] * 3,
    ),
}
"""The shape of each kind of layer, and the heads and width of each piece of its convolution."""


def recurrent(rank, seed, written, *, tp, page, kind):
    (shape, pieces), slot = _STATES[kind], len(seed)
    params = mamba_utils.Mamba2CacheParams(shape=shape(tp), layers=[0, 2])
    sizes = {"size": 8, "spec_state_size": 0, "mamba_layer_ids": [0, 2]}
    states = memory_pool.MambaPool(**sizes, cache_params=params, device=DEVICE)
    pool = memory_pool.HybridLinearKVPool(SIZE, BF16, page, HEADS // tp, 64, [1], DEVICE, states)
    table, rows = places(page, seed)
    for layer in range(2 * written):
        write_kv(pool, 1, rows, tp, rank, (1.0, 1.0))
        whole = [truth(f"{layer}{number}", *piece, 3) for number, piece in enumerate(pieces)]
        conv = torch.cat([shard(piece, tp, rank, 0).flatten(0, 1) for piece in whole])
        cache = states.mamba2_layer_cache(layer)
        cache.conv[0][slot] = conv.T if kind == "kda" else conv
        cache.temporal[slot] = shard(truth(layer, 8, *params.shape.temporal[1:]), tp, rank, 0)
    config = {"num_key_value_heads": HEADS, "n_groups": pieces[1][0]}
    return describe(pool, states, Rank(tp, rank, config, HEADS)), [table, [slot]]


@pytest.mark.parametrize("kind", _STATES)
@pytest.mark.parametrize("tps", [(1, 2), (4, 2)], ids=["split", "merged"])
def test_recurrent_state_moves_between_tp(opened, kind, tps):
    source, destination = (partial(recurrent, tp=tp, page=4 * tp, kind=kind) for tp in tps)
    check(opened, source, destination)


def test_any_other_pool_is_refused_by_name():
    pool = memory_pool.MLATokenToKVPoolFP4(SIZE, 1, torch.float4_e2m1fn_x2, 512, 64, 1, **COMMON)
    with pytest.raises(UnsupportedModelError, match="its pool is a MLATokenToKVPoolFP4"):
        describe(pool, None, Rank(1, 0, {}, 1))
    pools, _ = mla(0, "", False, tp=1, page=1, dtype=BF16)
    with pytest.raises(UnsupportedModelError, match="state of the kind minimax_index_k"):
        pools.check_sent(["minimax_index_k"])
