"""Describes one rank's cache in vLLM as a layout over the same memory."""

import re
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import torch
import vllm
from torch import Tensor

from kvtransfer.adapter.runner import Origin, RankCache
from kvtransfer.cache import PagedCache
from kvtransfer.errors import LayoutError, UnsupportedModelError
from kvtransfer.integrations.vllm.groups import group_of, is_recurrent, specs_of
from kvtransfer.integrations.vllm.pages import Layer, Piece, pieces_of
from kvtransfer.integrations.vllm.states import order_of_state, pieces_of_state
from kvtransfer.layout import Group, KVLayout, Plane, Sharding, Strides
from kvtransfer.layout.sharding import has_only_kv_heads, local_heads
from kvtransfer.model.fingerprint import Fields

_USUAL_NAME = re.compile(r"model\.layers\.\d+\.self_attn\.(attn|indexer\.k_cache)")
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
    places: dict[tuple[Origin, Group], int] = {}
    for number, group in enumerate(cache_config.kv_cache_groups):
        for name, spec in specs_of(group).items():
            if name not in owners:
                continue
            rows = group_of(group, name, sharding, rank)
            layer = Layer(name, spec, modules[name], views[name])
            split = len(layer.view) // cache_config.num_blocks
            if rows.block_size % split:
                raise LayoutError(f"the kernels' blocks of {name} do not hold whole rows")
            groups[number] = replace(
                rows, block_size=rows.block_size * rows.compression, compression=1
            )
            ours = Origin(number, split), replace(rows, block_size=rows.block_size // split)
            where = len(tensors), places.setdefault(ours, len(places))
            planes += _planes(layer, *_pieces(layer, rows, sharding, rank, total), *where)
            tensors.append(_bytes(layer))
    if not tensors:
        raise UnsupportedModelError("this model keeps no KV cache; drop --kv-transfer-config")
    origins, paging = zip(*places, strict=True)
    whole = 1 if config.model_config.use_mla else total or sharding.tp
    replica, replicas = sharding.replica(rank, whole)
    name, fields = model
    layout = KVLayout(
        name, paging, tuple(planes), replica=replica, replicas=replicas, config=fields
    )
    return RankCache(PagedCache(layout, tensors), groups, origins)


class LayerProgress:
    """Finds how many layers a forward pass has written, as it enters one attention after another.

    A cache counts as written once the pass has entered it and then another. An indexer's is never
    entered, and is written within its layer. Any other that is not entered holds the count back.
    State is left out of `caches`, since it moves only once the pass has ended.
    """

    def __init__(self, config: Any, cache_config: Any, caches: Set[str]) -> None:
        owners = {name for tensor in cache_config.kv_cache_tensors for name in tensor.layers}
        entered = (name for name in caches & owners if not name.endswith(".indexer.k_cache"))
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


def _total_heads(model: Any) -> int | None:
    """Return the KV heads of every layer, unless the config hints that layers differ."""
    total = int(model.get_total_num_kv_heads())
    alike = has_only_kv_heads(model.hf_text_config.to_dict(), total)
    return total if alike and not model.model_arch_config.per_layer_overrides else None


def _heads(spec: Any, sharding: Sharding, rank: int, total: int | None) -> range | None:
    if spec.max_tp_shards == 1:
        return range(spec.num_kv_heads)
    return local_heads(sharding, rank, spec.num_kv_heads, total)


def _pieces(
    layer: Layer, rows: Group, sharding: Sharding, rank: int, total: int | None
) -> tuple[list[tuple[Piece, range]], str]:
    """Return the pieces of a page with their heads, and the name of its order if it is opaque."""
    if "PrefixLM" in type(layer.module).__name__:
        raise UnsupportedModelError(
            f"{layer.name} attends to later tokens, so no prefix of its cache can be reused"
        )
    spec = layer.spec
    if is_recurrent(spec):
        if sharded := pieces_of_state(layer, sharding, rank):
            return sharded, ""
        heads, order = range(1) if spec.tp_replicated else None, order_of_state(layer)
    elif rows.state:  # A ring, which moves whole.
        heads, order = range(1) if spec.max_tp_shards == 1 else None, _order(layer)
    else:
        heads, order = _heads(spec, sharding, rank, total), _order(layer)
        if heads and (pieces := pieces_of(layer, rows)):
            return [(piece, heads) for piece in pieces], ""
    page = _whole_page(layer, *(1, 1) if rows.state else (layer.view.shape[2], spec.num_kv_heads))
    order += f" in vLLM {vllm.__version__}"
    if heads is None:
        return [(page, range(rank, rank + 1))], f"{order} at tp {sharding.tp}"
    return [(page, heads)], order


def _planes(
    layer: Layer, pieces: list[tuple[Piece, range]], opaque: str, tensor: int, group: int
) -> list[Plane]:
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
        for (part, dtype, channels, at, strides, scale), heads in pieces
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
    return f"{name} by {outer or 'heads'}"


def _whole_page(layer: Layer, rows: int, heads: int) -> Piece:
    page = layer.view[0]
    channels, rest = divmod(page.nbytes, rows * heads)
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
