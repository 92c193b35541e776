"""`PagedCache.from_views`, judged by real pulls against a copy made token by token with torch."""

import pytest
import torch

from kvtransfer import Connector, KVLayout, LayoutError, PagedCache, Part, Sharding
from tests.configs import DEEPSEEK_V4_FLASH, DEEPSEEK_V32, saved

L, B, N, H, D = 3, 5, 4, 6, 8
"""Layers, blocks, slots, heads and channels. All differ, so that any confusion shows."""
CONFIG = {"model_type": "llama", "num_hidden_layers": L, "num_key_value_heads": H, "head_dim": D}
NHD, TOKENS, TABLE = "block slot head channel", 10, [3, 0, 4]


@pytest.fixture
def model(tmp_path):
    return saved(tmp_path, CONFIG)


def kv(pairs):
    return [{"k": k, "v": v} for k, v in pairs]


def plain(*shape, **how):
    return kv(torch.zeros(L, 2, *shape, **how))


def test_compressed_rows_do_not_decide_the_block_size(tmp_path):
    model = saved(tmp_path, DEEPSEEK_V4_FLASH, num_hidden_layers=4)
    pool = PagedCache.allocate(KVLayout.from_model(model, block_size=256), 2)
    layers = [{} for _ in range(4)]
    for plane in pool.layout.planes:
        layers[plane.layer][plane.part] = pool.view(*plane.key)
    assert PagedCache.from_views(model, layers, axes=NHD).blocks == 2


def carver(device):
    """A function that makes tensors full of poison, and the list of all that it has made."""
    made = []

    def make(*shape, dtype=torch.float32):
        made.append(torch.full(shape, 99, device=device).to(dtype))
        return made[-1]

    return make, made


def naive(view, axes, block_size):
    """The view as [block, slot, head, channel], by torch alone."""
    names = axes.split()
    if "token" in names:
        at = names.index("token")
        view, names[at : at + 1] = view.unflatten(at, (-1, block_size)), ["block", "slot"]
    for name in set(NHD.split()) - set(names):
        view, names = view[None], [name, *names]
    return view.permute([names.index(name) for name in NHD.split()])


def check(opened, whole, build, axes, table=TABLE, device="cpu", transport="local", **options):
    """Pull into the views, and back out of them. Every other byte must keep its poison."""
    model = options.pop("model")
    (make, memory), (make_twin, expected) = carver(device), carver(device)
    layers, twins = build(make), build(make_twin)
    cache = PagedCache.from_views(model, layers, axes=axes, **options)
    source = PagedCache.allocate(whole, 1, device)
    for plane in whole.planes:
        view = source.view(*plane.key)
        view.copy_(torch.randint(0, 16, view.shape))
    numbers = sorted({plane.layer for plane in cache.layout.planes})
    for plane in cache.layout.planes:
        group = cache.layout.groups[plane.group]
        names = axes if isinstance(axes, str) else axes[plane.part]
        twin = naive(twins[numbers.index(plane.layer)][plane.part], names, group.block_size)
        for token in range(max(TOKENS - (group.window or 99) + 1, 0), TOKENS):
            row = source.view(*plane.key)[0, token, plane.heads.start : plane.heads.stop]
            twin[table[token // group.block_size], token % group.block_size] = row.view(twin.dtype)

    def pull(theirs, their_table, ours, our_table):
        offer = opened(Connector(theirs, listen="127.0.0.1:0")).offer(range(TOKENS), their_table)
        reader = opened(Connector(ours, transport=transport))
        assert reader.pull(offer.ticket, range(TOKENS), our_table).result().transport == transport

    pull(source, [0], cache, table)
    for got, want in zip(memory, expected, strict=True):
        assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))
    if cache.layout.index.keys() == whole.index.keys() and "sharding" not in options:
        pull(cache, table, back := PagedCache.allocate(whole, 1, device), [0])
        for key in whole.index:
            assert torch.equal(*(each.view(*key)[0, -1].float() for each in (back, source)))
    return cache


POOLS = {
    "a tensor each": (lambda z: kv((z(B, N, H, D), z(B, N, H, D)) for _ in range(L)), NHD),
    "one tensor, K's before V's": (lambda z: kv(z(2, L, B, N, H, D).transpose(0, 1)), NHD),
    "block-outer": (lambda z: kv(z(B, L, 2, H, N, D).movedim(0, 2)), "block head slot channel"),
    "fused per block": (lambda z: kv(z(B, 2, N, H, D).unbind(1) for _ in range(L)), NHD),
    "fused per head, V first": (
        lambda z: kv(z(B, H, N, 2 * D).chunk(2, -1)[::-1] for _ in range(L)),
        "block head slot channel",
    ),
    "interleaved channels": (lambda z: kv(z(L, B, N, H, D, 2).movedim(-1, 1)), NHD),
    "permuted": (lambda z: kv(z(L, 2, B, H, N, D).transpose(3, 4)), NHD),
    "block named last": (
        lambda z: kv(z(L, 2, B, N, H, D).movedim(2, -1)),
        "slot head channel block",
    ),
    "padded and sliced": (
        lambda z: kv(z(L, 2, 2 * B + 1, N + 1, H + 3, D + 5)[:, :, 1::2, :N, 2 : H + 2, 1 : D + 1]),
        NHD,
    ),
    "K transposed": (
        lambda z: kv((z(B, H, D, N), z(B, H, N, D)) for _ in range(L)),
        {"k": "block head channel slot", "v": "block head slot channel"},
    ),
}


@pytest.mark.parametrize("pool", POOLS)
def test_a_pull_lands_where_a_naive_copy_does(opened, model, pool, device):
    whole = KVLayout.from_model(model, block_size=TOKENS)
    check(opened, whole, *POOLS[pool], model=model, device=device)


def test_every_transport_reads_and_writes_views(opened, model, transport):
    whole = KVLayout.from_model(model, block_size=TOKENS)
    check(opened, whole, *POOLS["padded and sliced"], model=model, transport=transport)


@pytest.mark.parametrize(
    ("shape", "axes", "table", "options"),
    [
        ((B * N, H, D), "token head channel", TABLE, {"block_size": N}),
        ((B * N, H, D), "block head channel", range(19, 9, -1), {}),
        ((1, H, 12, D), "block head slot channel", [0], {}),
        ((H, 12, D), "head slot channel", [0], {}),
        ((B, N, 2, D), NHD, TABLE, {"sharding": Sharding(tp=3), "rank": 1}),
        ((B, N, D), "block slot channel", TABLE, {"sharding": Sharding(tp=12), "rank": 7}),
    ],
)
def test_flat_pools_single_blocks_and_ranks(opened, model, shape, axes, table, options):
    whole = KVLayout.from_model(model, block_size=TOKENS)
    cache = check(opened, whole, lambda z: kv(z(L, 2, *shape)), axes, table, model=model, **options)
    heads = {1: range(2, 4), 7: range(3, 4), None: range(H)}[options.get("rank")]
    assert {plane.heads for plane in cache.layout.planes} == {heads}


def test_a_pipeline_stage_gives_its_own_layers(opened, model):
    whole, stage = KVLayout.from_model(model, block_size=TOKENS), Sharding(pp=(1, 2))
    how = {"model": model, "sharding": stage, "rank": 1}
    cache = check(opened, whole, lambda z: kv(z(2, 2, B, N, H, D)), NHD, **how)
    assert {plane.layer for plane in cache.layout.planes} == {1, 2}


def test_windows_come_from_the_config(opened, tmp_path):
    model = saved(tmp_path, CONFIG, model_type="gemma2", sliding_window=3)
    whole = KVLayout.from_model(model, block_size=TOKENS)
    cache = check(opened, whole, *POOLS["block-outer"], model=model)
    assert [group.window for group in cache.layout.groups] == [3, None]


def test_mla_without_a_head_axis_and_an_indexer_cut_from_bytes(opened, tmp_path):
    model = saved(tmp_path, DEEPSEEK_V32, num_hidden_layers=1)

    def build(z):
        values, scales = z(B, N * 132, dtype=torch.uint8).split([N * 128, N * 4], 1)
        return [
            {
                "indexer": values.view(B, N, 128),
                "indexer_scale": scales.view(torch.float32).view(B, N, 1),
                "latent": z(B, N, 576, dtype=torch.bfloat16),
            }
        ]

    whole = KVLayout.from_model(model, block_size=TOKENS)
    cache = check(opened, whole, build, "block slot channel", model=model)
    assert cache.layout == KVLayout.from_model(model, block_size=N)


def test_a_layout_stands_for_a_model_that_has_no_known_config(opened):
    parts = [Part(0, "mine", H, D, "float32")]
    whole, ours = (KVLayout.from_parts("m", parts, block_size=n) for n in (TOKENS, N))
    check(opened, whole, lambda z: [{"mine": z(B * N, H, D)}], "token head channel", model=ours)
    with pytest.raises(LayoutError, match="rank= has no effect"):
        PagedCache.from_views(ours, [{"mine": torch.zeros(B, N, H, D)}], axes=NHD, rank=0)


@pytest.mark.parametrize("order", ["lpbnhd", "lpbhnd", "lbpnhd", "lbhnpd", "blpnhd", "bhlnpd"])
def test_the_layout_is_the_one_that_its_order_declares(model, order):
    sizes = dict(zip("lpbnhd", (L, 2, B, N, H, D), strict=True))
    memory = torch.zeros([sizes[axis] for axis in order]).permute([*map(order.index, "lpbnhd")])
    cache = PagedCache.from_views(
        model, kv(memory), axes="Block, slot, head, channel", dtype=None, block_size=None
    )
    assert cache.layout == KVLayout.from_model(model, block_size=N, order=order)


def test_fp8_in_bytes_takes_its_dtype_and_scales_from_the_caller(model):
    how = {"dtype": "fp8", "scales": {(1, "v"): 0.5}}
    cache = PagedCache.from_views(model, plain(B, N, H, D, dtype=torch.uint8), axes=NHD, **how)
    assert cache.layout == KVLayout.from_model(model, block_size=N, **how)


def last_v(view):
    return [*plain(B, N, H, D)[:-1], {"k": torch.zeros(B, N, H, D), "v": view}]


ONE = torch.zeros(B + 1, N, H, D + 1)


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        (plain(B, H, N, D), {}, 'head axis has size 4.* have 6.*"block head slot channel"'),
        (plain(B, N, D, H), {}, 'head axis has size 8.* have 6.*"block slot channel head"'),
        (plain(B, D, H, N), {}, 'channel axis has size 4.* have 8.*"block channel head slot"'),
        (plain(B, N, 2, D), {}, "head axis has size 2.* have 6.* sharding= and rank="),
        (plain(B, N, H * D), {"axes": "block slot channel"}, "head axis has size 1.* have 6"),
        (plain(B, N, H, D), {"block_size": 16}, "slot axis has size 4.* have 16"),
        (plain(B, N, H, D), {"axes": "slot block head channel"}, "make block the outermost"),
        (plain(H, B, N, D), {"axes": "head block slot channel"}, "make block the outermost"),
        (plain(B, N, H, D), {"axes": "block slot head dim"}, "name each of its 4 axes once"),
        (plain(B, N, H, D), {"axes": "block head head channel"}, "name each of its 4 axes once"),
        (plain(B, N, H, D), {"axes": "block token head channel"}, "token in place of both"),
        (plain(B, N, H, D), {"axes": {"k": NHD}}, "the axes of v are None"),
        (plain(B * N, H, D), {}, r"\[20, 6, 8\]; name each of its 3 axes"),
        (plain(B * N, H, D), {"axes": "token head channel"}, "give block_size="),
        (plain(21, H, D), {"axes": "token head channel", "block_size": N}, "21 tokens.* of 4"),
        (plain(B, N, 2, D), {"sharding": Sharding(tp=3)}, "3 ranks; say with rank="),
        (plain(B, N, H, D), {"order": "hnd"}, "order= has no effect"),
        (plain(B, N, H, D)[1:], {}, "2 layers were given, but this rank caches 3"),
        (plain(B, N, H, D) * 2, {}, "6 layers were given, but this rank caches 3"),
        ([{"k": each["k"]} for each in plain(B, N, H, D)], {}, r"\['k'\], but .* \['k', 'v'\]"),
        ([each | {"q": ONE} for each in plain(B, N, H, D)], {}, r"\['k', 'v', 'q'\], but"),
        ([tuple(each.values()) for each in plain(B, N, H, D)], {}, "a dict of non-empty tensors"),
        ([], {}, "a dict of non-empty tensors"),
        (last_v(ONE.numpy()), {}, "a dict of non-empty tensors"),
        (last_v(torch.zeros(B, N, H, D).half()), {}, "layer 2's v is torch.float16.* float32"),
        (last_v(torch.zeros(B + 1, N, H, D)), {}, "layer 2's v has 6 blocks.* has 5"),
        (plain(B, N, H, D, device="meta"), {}, "on meta"),
        (plain(B, N, H, D)[:1] * L, {}, "layer 0's k and layer 1's k overlap"),
        ([*plain(B, N, H, D)[1:], *kv([(ONE[1:, ..., 1:], ONE[:B, ..., :D])])], {}, "overlap in"),
        (last_v(torch.zeros(B, N, 1, D).expand(B, N, H, D)), {}, "strides of layer 2's v overlap"),
        (last_v(torch.zeros(1, N, H, D).expand(B, N, H, D)), {}, "0 bytes apart"),
    ],
)
def test_views_that_contradict_the_model_or_each_other(model, layers, options, message):
    with pytest.raises(LayoutError, match=message):
        PagedCache.from_views(model, layers, **{"axes": NHD} | options)
