"""Derives a layout from the caller's own views, for `PagedCache.from_views`.

The model's config says what each layer caches. The views' shapes must agree with it, and their
strides, offsets and storages say where the bytes lie.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, permutations
from operator import ne
from types import SimpleNamespace
from typing import TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from kvtransfer.errors import LayoutError
from kvtransfer.layout import KVLayout, Plane, Sharding, Strides

Layers = Sequence[Mapping[str, Tensor]]
Axes = str | Mapping[str, str]


class Options(TypedDict, total=False):
    """The arguments of `KVLayout.from_model` that views do not settle."""

    block_size: int
    dtype: object
    scales: Mapping[tuple[int, str], float]
    sharding: Sharding
    rank: int
    revision: str | None
    weights_id: str | None
    served: bool


def locate(
    model: str | os.PathLike[str] | KVLayout, layers: Layers, axes: Axes, options: Options
) -> tuple[KVLayout, list[Tensor]]:
    """Return the model's layout with each plane placed on its view, and its tensors, as bytes."""
    layout = _what_is_cached(model, layers, axes, options)
    views = {}
    for plane, given in _match(layout, layers).items():
        names = _axis_names(axes, plane.part, given)
        views[plane] = _canonical(plane, layout.groups[plane.group].block_size, given, names)
    _check_one_pool(views)

    # Views that lie side by side within a block, such as a fused K and V, share one tensor.
    pages = list[list[Plane]]()
    for plane in sorted(views, key=lambda plane: views[plane].data_ptr()):
        if not (pages and _in_one_block(views[pages[-1][0]], views[plane])):
            pages.append([])
        pages[-1].append(plane)
    placed, tensors = dict[Plane, Plane](), list[Tensor]()
    for planes in sorted(pages, key=lambda planes: layout.index[planes[0].key]):
        first, width = views[planes[0]], 0
        for plane in planes:
            offset, strides = views[plane].data_ptr() - first.data_ptr(), _strides(views[plane])
            placed[plane] = replace(plane, tensor=len(tensors), offset=offset, strides=strides)
            width = max(width, offset + _block_bytes(views[plane]))
        start, shape = first.storage_offset() * first.itemsize, (len(first), width)
        raw = first.new_empty(0, dtype=torch.uint8)
        tensors.append(raw.set_(first.untyped_storage(), start, shape, (strides.block, 1)))
    return replace(layout, planes=tuple(placed[plane] for plane in layout.planes)), tensors


def _what_is_cached(
    model: str | os.PathLike[str] | KVLayout, layers: Layers, axes: Axes, options: Options
) -> KVLayout:
    """Return a layout with the right planes and groups, whatever their places."""
    listed = layers if isinstance(layers, Sequence) else ()
    parts = [p for at in listed for p in (at.items() if isinstance(at, Mapping) else [("", None)])]
    if not parts or not all(isinstance(view, Tensor) and view.numel() for _, view in parts):
        raise LayoutError(
            "layers must be a list with a dict of non-empty tensors for each layer, such as "
            '[{"k": k, "v": v}, ...], or [{"latent": latent}, ...] for MLA'
        )
    options = cast(Options, {name: value for name, value in options.items() if value is not None})
    allowed = () if isinstance(model, KVLayout) else Options.__annotations__
    if extra := [name for name in options if name not in allowed]:
        others = ", ".join(allowed) or "none"
        raise LayoutError(f"{extra[0]}= has no effect here; the options are {others}")
    if isinstance(model, KVLayout):
        return model
    if "rank" not in options and (ranks := options.get("sharding", Sharding()).ranks) > 1:
        raise LayoutError(f"the sharding has {ranks} ranks; say with rank= which one this is")
    # An indexer has another dtype, and a latent beside `recent` is compressed.
    part, view = min(parts, key=lambda each: {"k": 0, "recent": 0, "latent": 1}.get(each[0], 2))
    assert view is not None
    sizes = dict(zip(_axis_names(axes, part, view), view.shape, strict=True))
    if "token" in sizes and "block_size" not in options:
        raise LayoutError("a token axis does not show the size of a block; give block_size=")
    seen: Options = {"dtype": view.dtype, "block_size": sizes.get("slot", 1)}
    return KVLayout.from_model(model, **(seen | options))


def _axis_names(axes: Axes, part: str, view: Tensor) -> list[str]:
    text = axes.get(part) if isinstance(axes, Mapping) else axes
    names = text.lower().replace(",", " ").split() if isinstance(text, str) else []
    known = {"token", "head", "channel"} if "token" in names else set(Strides._fields)
    if not len(known.intersection(names)) == len(names) == view.ndim:
        raise LayoutError(
            f"the axes of {part} are {text!r}, and its shape is {list(view.shape)}; name each of "
            f"its {view.ndim} axes once, in one string: block, slot (a token's place in its "
            "block), head and channel, or token in place of both block and slot"
        )
    return names


def _match(layout: KVLayout, layers: Layers) -> dict[Plane, Tensor]:
    """Pair each plane with its view. Refuse a missing or extra layer or part."""
    numbers = sorted({plane.layer for plane in layout.planes})
    if len(layers) != len(numbers):
        raise LayoutError(
            f"{len(layers)} layers were given, but this rank caches {len(numbers)}; give layers "
            f"{numbers[0]} to {numbers[-1]} in order, or for a pipeline stage sharding= and rank="
        )
    given = dict(zip(numbers, layers, strict=True))
    for number, parts in given.items():
        if set(parts) != set(wanted := [p.part for p in layout.planes if p.layer == number]):
            raise LayoutError(
                f"layer {number} has the parts {list(parts)}, but the model caches {wanted}; "
                "give exactly those"
            )
    return {plane: given[plane.layer][plane.part] for plane in layout.planes}


def _canonical(plane: Plane, block_size: int, view: Tensor, names: list[str]) -> Tensor:
    """Check a view against its plane, and return it as `[block, slot, head, channel]`."""
    as_bytes = view.dtype == torch.uint8 and plane.itemsize == 1
    if not as_bytes and view.dtype != getattr(torch, plane.dtype, None):
        raise LayoutError(f"{plane} is {view.dtype}, but must be {plane.dtype}; use one dtype")
    wanted = {"head": len(plane.heads), "channel": plane.channels}
    if "token" not in names:
        wanted["slot"] = block_size
    _check_shape(plane, wanted, list(view.shape), names)

    sizes = dict(zip(names, view.shape, strict=True))
    strides = dict(zip(names, view.stride(), strict=True))
    if "token" in names:
        if sizes["token"] % block_size:
            raise LayoutError(
                f"{plane} has {sizes['token']} tokens, which do not fill blocks of {block_size}; "
                "correct block_size, or slice the view to whole blocks"
            )
        sizes |= {"block": sizes["token"] // block_size, "slot": block_size}
        strides |= {"block": strides["token"] * block_size, "slot": strides["token"]}
    shape, steps, span = list[int](), list[int](), 1
    for name in reversed(Strides._fields):
        shape.insert(0, sizes.get(name, 1))
        steps.insert(0, strides[name] if shape[0] > 1 else span)  # With size 1, any stride does.
        span += (shape[0] - 1) * steps[0]
    view = view.as_strided(shape, steps)
    if (apart := _strides(view).block) < (spans := _block_bytes(view)):
        raise LayoutError(
            f"the blocks of {plane} are {apart:,} bytes apart, but each spans {spans:,}; "
            f'correct axes="{" ".join(names)}", or make block the outermost of them in memory'
        )
    return view


def _check_shape(plane: Plane, wanted: dict[str, int], shape: list[int], names: list[str]) -> None:
    """Refuse sizes that contradict the model, and suggest the nearest order of axes that fits."""

    def size_of(name: str, order: Sequence[str]) -> int:
        return shape[order.index(name)] if name in order else 1

    for name in (name for name in wanted if size_of(name, names) != wanted[name]):
        fix = "check the model and the axes, and for a tensor-parallel rank sharding= and rank="
        sure = {"head", "channel", name}  # The block size may have been read off a wrong axis.
        fits = [at for at in permutations(names) if all(size_of(n, at) == wanted[n] for n in sure)]
        if fits:
            nearest = min(fits, key=lambda order: sum(map(ne, order, names)))
            fix = f'its shape fits axes="{" ".join(nearest)}"'
        raise LayoutError(
            f'{plane} is {shape} with axes="{" ".join(names)}", so its {name} axis has size '
            f"{size_of(name, names)}, but it must have {wanted[name]}; {fix}"
        )


def _check_one_pool(views: Mapping[Plane, Tensor]) -> None:
    """Refuse views that differ in their device or their number of blocks, or that overlap."""
    first, like = next(iter(views.items()))
    for plane, view in views.items():
        if (len(view), view.device) != (len(like), like.device) or view.is_meta:
            raise LayoutError(
                f"{plane} has {len(view)} blocks on {view.device}, and {first} has {len(like)} on "
                f"{like.device}; give all views one number of blocks, on one cpu or cuda device"
            )
    addresses = {str(plane): _addresses(view) for plane, view in views.items()}
    for one, other in combinations(addresses, 2):
        if np.shares_memory(addresses[one], addresses[other]):
            raise LayoutError(f"{one} and {other} overlap in memory; give each its own bytes")


def _addresses(view: Tensor) -> np.ndarray:
    """Return a view's geometry as an array. Never read it, since it may point into a GPU."""
    interface = {"data": (view.data_ptr(), True), "typestr": f"V{view.itemsize}", "version": 3}
    interface |= {"shape": tuple(view.shape), "strides": tuple(_strides(view))}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _in_one_block(first: Tensor, later: Tensor) -> bool:
    """Whether each block of `later` ends before the next block of `first` begins."""
    end = later.data_ptr() - first.data_ptr() + _block_bytes(later)
    same = first.untyped_storage().data_ptr() == later.untyped_storage().data_ptr()
    return same and end <= _strides(first).block == _strides(later).block


def _strides(view: Tensor) -> Strides:
    return Strides(*(stride * view.itemsize for stride in view.stride()))


def _block_bytes(view: Tensor) -> int:
    """Return the bytes from a block's first value to the end of its last."""
    axes = zip(view.shape[1:], _strides(view)[1:], strict=True)
    return view.itemsize + sum((size - 1) * stride for size, stride in axes)
