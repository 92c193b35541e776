"""Describes one rank's cache in vLLM as a layout over the same memory."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import vllm
from torch import Tensor

from kvtransfer.adapter.runner import RankCache
from kvtransfer.cache import PagedCache
from kvtransfer.errors import LayoutError, UnsupportedModelError
from kvtransfer.integrations.vllm.pages import Layer, Piece, pieces_of
from kvtransfer.layout import Group, KVLayout, Plane, Sharding, Strides
from kvtransfer.model.fingerprint import Fields

# By exact class, since each subclass frees or rewrites blocks in a way of its own.
_WHOLE = {"FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager"}
_SLIDING = {"SlidingWindowSpec", "SlidingWindowMLASpec", "SlidingWindowManager"}
_USUAL_NAME = re.compile(r"model\.layers\.\d+\.self_attn\.(attn|indexer\.k_cache)")
_HEAD_COUNTS = re.compile(r'(?:key_value_heads|kv_heads?)\w*": (\d+|\[)')
_FIX_ORDER = "set VLLM_KV_CACHE_LAYOUT to LBNHC or LBHNC"


def translate(
    config: Any,
    cache_config: Any,
    views: Mapping[str, Tensor],
    model: tuple[str, Fields],
    rank: int,
) -> RankCache:
    """Describe a rank's cache. `model` is the fingerprint and its fields."""
    parallel, modules = config.parallel_config, config.compilation_config.static_forward_context
    sharding = Sharding(
        tp=parallel.tensor_parallel_size,
        dcp=parallel.decode_context_parallel_size,
        interleave=parallel.cp_kv_cache_interleave_size,
    )
    rank, total = rank % sharding.tp, _total_heads(config.model_config)
    # A layer that reads another's cache has a view, but no memory of its own.
    owners = {name for tensor in cache_config.kv_cache_tensors for name in tensor.layers}
    groups, planes, tensors = dict[int, Group](), list[Plane](), list[Tensor]()
    for number, group in enumerate(cache_config.kv_cache_groups):
        for name, spec in specs_of(group).items():
            if name in owners:
                groups[number] = groups.get(number) or group_of(group, sharding, rank)
                layer = Layer(name, spec, modules[name], views[name])
                heads = _heads(spec, sharding, rank, total)
                planes += _planes(layer, heads, sharding, rank, len(tensors), len(groups) - 1)
                tensors.append(_bytes(layer))
    if not tensors:
        raise UnsupportedModelError("this model keeps no KV cache; drop --kv-transfer-config")
    if len({len(tensor) for tensor in tensors}) > 1:
        raise LayoutError(
            "the attention kernels split the blocks of some layers and not of others; "
            "choose a --block-size that they all take as it is, such as 64"
        )
    split = len(tensors[0]) // cache_config.num_blocks
    ours = tuple(replace(each, block_size=each.block_size // split) for each in groups.values())
    whole = 1 if config.model_config.use_mla else total or sharding.tp
    replica, replicas = sharding.replica(rank, whole)
    name, fields = model
    layout = KVLayout(name, ours, tuple(planes), replica=replica, replicas=replicas, config=fields)
    return RankCache(PagedCache(layout, tensors), groups, split)


class LayerProgress:
    """Finds how many layers a forward pass has written, as it enters one attention after another.

    A cache counts as written once the pass has entered it and then another. An indexer's is never
    entered, and is written within its layer. Any other that is not entered holds the count back.
    """

    def __init__(self, config: Any, cache_config: Any, views: Mapping[str, Tensor]) -> None:
        owners = {name for tensor in cache_config.kv_cache_tensors for name in tensor.layers}
        entered = (name for name in views.keys() & owners if not name.endswith(".indexer.k_cache"))
        self._caches = sorted(((_number(name), name) for name in entered), reverse=True)
        if config.parallel_config.use_ubatching:  # Each part of a batch enters every layer.
            self._caches.append((0, ""))
        self.restart()

    def restart(self) -> None:
        self._unwritten, self._entered = self._caches.copy(), set[str]()

    def enter(self, name: str) -> int:
        """Note that the pass enters a cache. Return the first layer that may not be written yet."""
        unwritten = self._unwritten
        while len(unwritten) > 1 and unwritten[-1][1] in self._entered and unwritten[-1][1] != name:
            unwritten.pop()
        self._entered.add(name)
        return unwritten[-1][0] if unwritten else 0


def specs_of(group: Any) -> dict[str, Any]:
    """Return each layer's spec by name. Later releases keep them in the group itself."""
    holder = group if hasattr(group, "manager_config") else group.kv_cache_spec
    specs = getattr(holder, "kv_cache_specs", dict.fromkeys(group.layer_names, holder))
    return {name: specs[name] for name in group.layer_names if name in specs}


def group_of(group: Any, sharding: Sharding, rank: int) -> Group:
    """Describe a group in the scheduler's blocks. Each token must have one fixed row."""
    specs = specs_of(group)
    for name, spec in specs.items():
        if manager := getattr(group, "manager_config", None):
            kind, policy, cacheable = manager.manager_cls, manager.params, group.prefix_cacheable
        else:
            kind, policy, cacheable = type(spec), spec, spec.prefix_cacheable
        if kind.__name__.startswith("ChunkedLocal"):
            raise UnsupportedModelError(
                f"{name} frees its blocks chunk by chunk; pass --disable-hybrid-kv-cache-manager"
            )
        ordinary = cacheable and group.enable_kv_transfer and not group.host_resident
        if kind.__name__ not in _WHOLE | _SLIDING or not ordinary or spec.tokens_per_state != 1:
            raise UnsupportedModelError(
                f"kvtransfer cannot move the cache of {name} ({kind.__name__}); it moves full and "
                "sliding-window attention, and no recurrent, compressed or host-resident state"
            )
    window = policy.sliding_window if kind.__name__ in _SLIDING else None
    if sharding.dcp == 1 or not spec.dcp_sharded:
        return Group(spec.block_size, window=window)
    return Group(
        spec.block_size,
        interleave=sharding.interleave,
        ranks=sharding.dcp,
        rank=rank % sharding.dcp,
        window=window,
    )


def _total_heads(model: Any) -> int | None:
    """Return the KV heads of every layer, unless the config hints that layers differ."""
    total = int(model.get_total_num_kv_heads())
    named = set(_HEAD_COUNTS.findall(json.dumps(model.hf_text_config.to_dict(), default=str)))
    alike = named <= {str(total)} and not model.model_arch_config.per_layer_overrides
    return total if alike else None


def _heads(spec: Any, sharding: Sharding, rank: int, total: int | None) -> range | None:
    """Return the rank's heads, or None if it has one and nothing says which others share it."""
    if spec.max_tp_shards == 1:
        return range(spec.num_kv_heads)
    if spec.num_kv_heads > 1 or sharding.tp == 1:
        return range(rank * spec.num_kv_heads, (rank + 1) * spec.num_kv_heads)
    return sharding.heads(rank, total, dcp=1) if total and total <= sharding.tp else None


def _planes(
    layer: Layer, heads: range | None, sharding: Sharding, rank: int, tensor: int, group: int
) -> list[Plane]:
    if "PrefixLM" in type(layer.module).__name__:
        raise UnsupportedModelError(
            f"{layer.name} attends to later tokens, so no prefix of its cache can be reused"
        )
    pieces, opaque = pieces_of(layer) if heads else None, ""
    if pieces is None:
        pieces, opaque = [_whole_page(layer)], _order(layer)
    if heads is None:
        heads, opaque = range(rank, rank + 1), f"{opaque} at tp {sharding.tp}"
    number = _number(layer.name)
    prefix = "" if _USUAL_NAME.fullmatch(layer.name) else f"{layer.name}."
    return [
        Plane(
            number,
            prefix + part,
            dtype,
            heads,
            channels,
            tensor,
            at,
            strides,
            group=group,
            scale=scale,
            opaque=opaque,
        )
        for part, dtype, channels, at, strides, scale in pieces
    ]


def _number(name: str) -> int:
    """Return a cache's layer. A drafter's layers, or two in one block, may have the same number."""
    return int(next(iter(re.findall(r"\.(\d+)\.", f".{name}.")), 0))


def _order(layer: Layer) -> str:
    """Name all that might decide how an unknown page is arranged."""
    _, heads, tokens, _ = layer.view.shape
    outer = "tokens" if min(heads, tokens) > 1 and layer.strides.slot > layer.strides.head else ""
    words = layer.backend, getattr(layer.module, "isa", ""), layer.view.dtype, layer.cache_dtype
    name = " ".join(str(word).removeprefix("torch.") for word in words if word)
    return f"{name} by {outer or 'heads'} in vLLM {vllm.__version__}"


def _whole_page(layer: Layer) -> Piece:
    page, tokens, heads = layer.view[0], layer.view.shape[2], layer.spec.num_kv_heads
    channels, rest = divmod(page.nbytes, tokens * heads)
    if rest or _span(layer) != page.nbytes:
        raise LayoutError(
            f"kvtransfer does not know the pages of {layer.backend}, and can move them whole "
            f"only if they have no gaps; {_FIX_ORDER}"
        )
    strides = Strides(layer.strides.block, heads * channels, channels, 1)
    return Piece("page", "uint8", channels, 0, strides)


def _span(layer: Layer) -> int:
    """Return the bytes from a block's first to its last."""
    axes = zip(layer.view.shape[1:], layer.view.stride()[1:], strict=True)
    return (1 + sum((size - 1) * stride for size, stride in axes)) * layer.view.itemsize


def _bytes(layer: Layer) -> Tensor:
    """Return the layer's memory as `[blocks, bytes]`, a shape that claims nothing."""
    view, block = layer.view, layer.strides.block
    if _span(layer) > block:
        raise LayoutError(f"{layer.name} keeps its heads outside its blocks; {_FIX_ORDER}")
    start, shape = view.storage_offset() * view.itemsize, (len(view), _span(layer))
    raw = torch.empty(0, dtype=torch.uint8, device=view.device)
    return raw.set_(view.untyped_storage(), start, shape, (block, 1))
