"""Describes one rank's pools in SGLang as a layout over the same memory.

Pools go by their exact class, since each subclass arranges its pages in a way of its own. The
first group is the full attention's, and a window's and the recurrent state's follow if they exist.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvtransfer.cache import PagedCache
from kvtransfer.errors import UnsupportedModelError
from kvtransfer.layout import Group, Ints, KVLayout, Plane, Sharding, Strides, dtype_name
from kvtransfer.layout.sharding import has_only_kv_heads, local_heads
from kvtransfer.model.dtypes import DS_MLA_BYTES
from kvtransfer.model.fingerprint import Fields

WINDOW, STATE, _INDEXER = "swa", "mamba", "dsa"
"""SGLang's names for the kinds of cache that it sends beside the full attention's."""
_GROUP_COUNTS = "n_groups", "mamba_n_groups"
"""Where a config gives the groups of Mamba2's B and C."""


@dataclass(frozen=True)
class Rank:
    """What a description needs besides the pools."""

    tp: int
    rank: int
    config: Mapping[str, Any]
    kv_heads: int
    """The model's, over all ranks."""
    window: int | None = None
    """How many tokens before a query SGLang keeps in a window's pool."""
    scale: Callable[[int, str], float] = lambda layer, part: 1.0
    """The scale of a layer's "k", "v" or "latent" in fp8."""


@dataclass
class Pools:
    """A rank's planes and their memory. `kinds` has SGLang's name for each group but the first."""

    rank: Rank
    groups: list[Group]
    kinds: list[str] = field(default_factory=list)
    planes: list[Plane] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    sent: list[str] = field(default_factory=list)
    """The kinds in the order in which SGLang gives their indices."""

    def cache(self, model: str, fields: Fields) -> PagedCache:
        keys = [plane.heads for plane in self.planes if plane.part == "k"]
        whole = self.rank.tp * len(keys[0]) if keys else 1
        sharding = Sharding(tp=self.rank.tp)
        replica, replicas = sharding.replica(self.rank.rank, min(whole, self.rank.kv_heads))
        layout = KVLayout(
            model,
            (*self.groups,),
            (*self.planes,),
            replica=replica,
            replicas=replicas,
            config=fields,
        )
        return PagedCache(layout, self.tensors)

    def check_sent(self, kinds: Sequence[str]) -> None:
        """Refuse a pool of which SGLang's own backends would move more than we have described."""
        if other := set(kinds) - {*self.kinds, _INDEXER}:
            raise _refused(f"its pool has state of the kind {min(other)}")
        self.sent = list(kinds)

    def tails(self, indices: Sequence[Any]) -> list[Ints]:
        """Return the last pages of each group but the first, given SGLang's state indices."""
        return [np.ravel(indices[self.sent.index(kind)]) for kind in self.kinds]

    def add(
        self, layer: int, group: int, pages: Tensor, *parts: tuple[str, Tensor, range, str, float]
    ) -> None:
        """Add one tensor. Each part has a name, a view of it, its heads, a dtype and a scale."""
        for part, view, heads, dtype, scale in parts:
            strides = Strides(*(stride * view.itemsize for stride in view.stride()))
            where = len(self.tensors), view.data_ptr() - pages.data_ptr(), strides
            what = layer, part, dtype, heads, view.shape[3]
            self.planes.append(Plane(*what, *where, group=group, scale=scale))
        start, size = (each * pages.itemsize for each in (pages.storage_offset(), pages.stride(0)))
        raw = pages.new_empty(0, dtype=torch.uint8)
        self.tensors.append(raw.set_(pages.untyped_storage(), start, (len(pages), size), (size, 1)))

    def add_group(self, kind: str, group: Group) -> int:
        self.kinds.append(kind)
        self.groups.append(group)
        return len(self.kinds)


def describe(pool: Any, states: Any, rank: Rank) -> Pools:
    """Describe SGLang's pool of tokens, and its pool of recurrent states if it has one."""
    pools = Pools(rank, [Group(pool.page_size)])
    match type(pool).__name__:
        case "SWAKVPool":
            assert rank.window
            window = pools.add_group(WINDOW, Group(pool.page_size, window=rank.window + 1))
            for part, group in (pool.full_kv_pool, 0), (pool.swa_kv_pool, window):
                places = pool.layers_mapping.items()
                layers = [layer for layer, (_, slides) in places if slides == bool(group)]
                _add_attention(pools, part, layers, group)
        case "HybridLinearKVPool":
            _add_attention(pools, pool.full_kv_pool, [*pool.full_attention_layer_id_mapping], 0)
        case _:
            _add_attention(pools, pool, range(pool.layer_num), 0)
    if states:
        _add_states(pools, states)
    return pools


def _refused(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"kvtransfer cannot move this cache: {reason}; docs/sglang.md lists the pools that it knows"
    )


def _add_attention(pools: Pools, pool: Any, layers: Sequence[int], group: int) -> None:
    if (add := _ATTENTION.get(type(pool).__name__)) is None:
        raise _refused(f"its pool is a {type(pool).__name__}")
    if pool.post_capture_active or torch.version.hip:
        raise _refused("its pool is sized after graph capture, or is on ROCm")
    for index, layer in enumerate(layers):
        add(pools, pool, index, layer, group)


def _paged(rows: Tensor, pool: Any) -> Tensor:
    """Return `[rows, ...]` as `[pages, page, ...]`."""
    return torch.unflatten(rows[: len(rows) - len(rows) % pool.page_size], 0, (-1, pool.page_size))


def _encoding(pools: Pools, pool: Any, layer: int, part: str) -> tuple[str, float]:
    scale = pools.rank.scale(layer, part) if pool.dtype.itemsize == 1 else 1.0
    return dtype_name(pool.dtype), scale


def _add_mha(pools: Pools, pool: Any, index: int, layer: int, group: int) -> None:
    if pool.is_quantized_kv_cache:
        raise _refused(f"its pool is quantised as {pool.quant_method.name}")
    if pool.kv_cache_layout not in ("nhd", "hnd"):
        raise _refused(f"its pool has the order {pool.kv_cache_layout}")
    rank = pools.rank
    # Step-3.5 gives its windowed layers' heads under a name that says nothing of KV.
    alike = has_only_kv_heads(rank.config, rank.kv_heads)
    total = rank.kv_heads if alike and "attention_other_setting" not in rank.config else None
    heads = local_heads(Sharding(tp=rank.tp), rank.rank, pool.head_num, total)
    for part, buffer in ("k", pool.k_buffer[index]), ("v", pool.v_buffer[index]):
        pages = buffer.transpose(1, 2) if pool.kv_cache_layout == "hnd" else _paged(buffer, pool)
        name = part if heads else f"{part} at tp {rank.tp}"
        ours = heads or range(rank.rank, rank.rank + 1)
        pools.add(layer, group, pages, (name, pages, ours, *_encoding(pools, pool, layer, part)))


def _add_latent(pools: Pools, pool: Any, index: int, layer: int, group: int) -> None:
    if pool.kv_scale_buffer is not None:
        raise _refused("its latents have a scale for each token")
    if len(rows := pool.kv_buffer[index]):  # Or the layer reads another's.
        encoding = _encoding(pools, pool, layer, "latent")
        if pool.dsa_kv_cache_store_fp8:
            encoding = "fp8_ds_mla" if pool.kv_cache_dim == DS_MLA_BYTES else "uint8", 1.0
        pages = _paged(rows, pool)
        pools.add(layer, group, pages, ("latent", pages, range(1), *encoding))


def _add_sparse(pools: Pools, pool: Any, index: int, layer: int, group: int) -> None:
    """Add a latent, and an indexer whose page has the keys of all its tokens, then their scales."""
    if pool.use_fp4_indexer or pool.index_kpool > 1 or pool.index_page_size != pool.page_size:
        raise _refused("its indexer keeps fp4 keys, or pools them")
    _add_latent(pools, pool, index, layer, group)
    pages = pool.index_k_with_scale_buffer[index][: (pool.size + pool.page_size) // pool.page_size]
    if len(pages):  # Or the layer reuses an earlier one's choice.
        keys, scales = pages.tensor_split([pool.page_size * pool.index_head_dim], dim=1)
        keys, scales = (
            each.unflatten(1, (pool.page_size, 1, -1))
            for each in (keys, scales.view(torch.float32))
        )
        indexer = "indexer", keys, range(1), "float8_e4m3fn", 1.0
        pools.add(layer, group, pages, indexer, ("indexer_scale", scales, range(1), "float32", 1.0))


_ATTENTION = {
    "MHATokenToKVPool": _add_mha,
    "MLATokenToKVPool": _add_latent,
    "DSATokenToKVPool": _add_sparse,
}


def _add_states(pools: Pools, pool: Any) -> None:
    """Add each layer's convolution, as a plane for each piece that TP shards, and its state."""
    replays = pool.enable_linear_replayssm or pool.enable_linear_replayssm_spec
    if type(pool).__name__ != "MambaPool" or replays or pool._slot_siblings:
        raise _refused("its recurrent layers keep more than a convolution and a state")
    group, states, rank = pools.add_group(STATE, Group(1, state=True)), pool.mamba_cache, pools.rank

    def part(name: str, view: Tensor, shards: int) -> tuple[str, Tensor, range, str, float]:
        first = Sharding(tp=rank.tp).heads(rank.rank, shards, dcp=1).start * view.shape[1]
        return name, view[:, None], range(first, first + view.shape[1]), dtype_name(view.dtype), 1.0

    for index, layer in enumerate(pool.mamba_layer_ids):
        for number, convs in enumerate(states.conv):
            conv = convs[index].transpose(1, 2) if pool.conv_slice_axis else convs[index]
            pieces = _conv_pieces(pool, conv.shape[1], rank)
            views = conv.split([size for size, _ in pieces.values()], dim=1)
            named = zip(pieces.items(), views, strict=True)
            parts = [
                part(f"conv{number}/{name}", view, shards) for (name, (_, shards)), view in named
            ]
            pools.add(layer, group, conv, *parts)
        if (temporal := states.temporal[index]).numel():
            pools.add(layer, group, temporal, part("temporal", temporal.flatten(2), rank.tp))


def _conv_pieces(pool: Any, channels: int, rank: Rank) -> dict[str, tuple[int, int]]:
    """Return each piece's channels on this rank, and how many distinct shards it has."""
    tp, (heads, head_size, state_size) = rank.tp, pool.mamba_cache.temporal.shape[2:]
    declared, values = pool.conv_shard_groups or (), heads * head_size
    if sum(declared) == channels * tp and not any(size % tp for size in declared):
        return {str(number): (size // tp, tp) for number, size in enumerate(declared)}
    if len(pool.mamba_cache.conv) == 1 and (channels == values or not state_size):
        return {"x": (channels, tp)}
    groups = next((rank.config[key] for key in _GROUP_COUNTS if key in rank.config), 0)
    rest = max(groups // tp, 1) * state_size
    if groups and not declared and channels == values + 2 * rest:
        return {"x": (values, tp), "B": (rest, min(groups, tp)), "C": (rest, min(groups, tp))}
    return {f"all at tp {tp}": (channels, tp)}  # Nothing says how it shards.
