"""Lay a model's parts out in memory, given the order of the axes.

An order names six axes, outermost first: l(ayer), p(art), b(lock), n (the slot of a token in its
block), h(ead) and d (channel). Axes before `b` number separate tensors. So "lpbnhd" is a K and a
V tensor per layer, "lbhnpd" packs K and V per token, and "blpnhd" is one tensor for all layers.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from kvtransfer.errors import LayoutError
from kvtransfer.layout.geometry import Group, KVLayout, Plane, Strides
from kvtransfer.layout.sharding import Sharding
from kvtransfer.model.dtypes import ITEMSIZE, dtype_name
from kvtransfer.model.families import Part

_SHORT_ORDERS = {"nhd": "lpbnhd", "hnd": "lpbhnd"}
_SIDE_ORDER = "lbpnhd"


class Arrangement(TypedDict, total=False):
    """How parts are spread over ranks and placed in memory."""

    block_size: int
    order: str
    sharding: Sharding
    rank: int
    transpose_k: bool
    align: int
    scales: Mapping[tuple[int, str], float]


@dataclass
class _Draft:
    """A plane whose offset and strides are still being worked out."""

    part: Part
    group: int
    heads: range
    sizes: dict[str, int]
    offset: int = 0
    strides: dict[str, int] = field(default_factory=dict)


def arrange(
    model: str,
    parts: list[Part],
    layer_count: int = 0,
    *,
    block_size: int = 16,
    order: str = "nhd",
    sharding: Sharding = Sharding(),
    rank: int = 0,
    transpose_k: bool = False,
    align: int = 1,
    scales: Mapping[tuple[int, str], float] | None = None,
) -> KVLayout:
    """Place the parts. `align` pads pages to a multiple of bytes; `scales` go by (layer, part).

    `layer_count` tells the pipeline stages of any last layers that cache nothing.
    """
    order = _check_order(order, transpose_k)
    if not parts or align < 1:
        raise LayoutError("a layout needs one or more parts, and an align of 1 or more")
    if unknown := set(scales or ()) - {(part.layer, part.name) for part in parts}:
        raise LayoutError(
            f"scales has the key {unknown.pop()!r}, which is no (layer, part) of this model; "
            f"its parts are {', '.join(dict.fromkeys(part.name for part in parts))}"
        )
    layers = sharding.layers(rank, layer_count or 1 + max(part.layer for part in parts))
    # Every rank lists every group, so that block tables line up across pipeline stages.
    groups = list(dict.fromkeys(_group(part, block_size, sharding, rank) for part in parts))
    drafts = []
    for part in (part for part in parts if part.layer in layers):
        group = _group(part, block_size, sharding, rank)
        heads = sharding.heads(rank, part.heads, group.ranks)
        sizes = {"n": group.block_size, "h": len(heads), "d": part.channels}
        drafts.append(_Draft(part, groups.index(group), heads, sizes))

    if not drafts:
        raise LayoutError(
            f"layers {layers[0]} to {layers[-1]}, the stage of rank {rank}, cache nothing; "
            "choose a pp whose stages each have a layer with a cache"
        )

    def axes(draft: _Draft) -> list[str]:
        return (_SIDE_ORDER if draft.part.side or draft.part.state else order).split("b")

    def tensor(draft: _Draft) -> Hashable:
        return draft.group, draft.part.side, *(_label(draft, axis) for axis in axes(draft)[0])

    planes = []
    for number, members in enumerate(_split(drafts, tensor)):
        page = -(-_place(members, axes(members[0])[1], transpose_k) // align) * align
        planes += [_plane(draft, number, page, scales or {}) for draft in members]
    planes.sort(key=lambda plane: plane.layer)
    heads_total = min(draft.part.heads for draft in drafts)
    replica, replicas = sharding.replica(rank, heads_total)
    return KVLayout(model, tuple(groups), tuple(planes), replica=replica, replicas=replicas)


def _check_order(order: str, transpose_k: bool) -> str:
    axes = _SHORT_ORDERS.get(order.lower(), order.lower())
    if sorted(axes) != sorted("lpbnhd") or set(axes.split("b")[0]) - set("lp"):
        raise LayoutError(
            f"order {order!r} is unknown; use nhd, hnd, or the six letters of lpbnhd "
            "in any order that has n, h and d after b"
        )
    if transpose_k and axes.index("p") > min(axes.index("n"), axes.index("d")):
        raise LayoutError(f"transpose_k needs p before n and d, which order {order!r} lacks")
    return axes


def _group(part: Part, block_size: int, sharding: Sharding, rank: int) -> Group:
    if part.state:
        return Group(1, state=True)
    interleave = sharding.interleave if sharding.dcp > 1 else 1
    return Group(
        -(-block_size // max(part.compression, 1)),  # A block spans `block_size` tokens or more.
        interleave=interleave,
        ranks=sharding.dcp,
        rank=rank % sharding.dcp,
        window=part.window,
        chunk=part.chunk,
        compression=part.compression,
    )


def _label(draft: _Draft, axis: str) -> Hashable:
    return draft.part.layer if axis == "l" else draft.part.name


def _split(drafts: Iterable[_Draft], key: Callable[[_Draft], Hashable]) -> list[list[_Draft]]:
    split: dict[Hashable, list[_Draft]] = {}
    for draft in drafts:
        split.setdefault(key(draft), []).append(draft)
    return list(split.values())


def _place(drafts: list[_Draft], axes: str, transpose_k: bool) -> int:
    """Fill in offsets and strides, and return the bytes that the drafts take together."""
    if transpose_k and "p" not in axes and drafts[0].part.name == "k":
        axes, transpose_k = axes.translate(str.maketrans("nd", "dn")), False
    if not axes:
        return ITEMSIZE[dtype_name(drafts[0].part.dtype)]
    axis, inner = axes[0], axes[1:]
    if axis in "lp":  # Members may differ in size, so they follow one another.
        total = 0
        for members in _split(drafts, lambda draft: _label(draft, axis)):
            size = _place(members, inner, transpose_k)
            for draft in members:
                draft.offset += total
            total += size
        return total
    sizes = {draft.sizes[axis] for draft in drafts}
    if len(sizes) > 1:
        raise LayoutError(
            f"parts of sizes {sorted(sizes)} cannot share axis {axis}; put l and p before it"
        )
    stride = _place(drafts, inner, transpose_k)
    for draft in drafts:
        draft.strides[axis] = stride
    return stride * sizes.pop()


def _plane(draft: _Draft, tensor: int, page: int, scales: Mapping[tuple[int, str], float]) -> Plane:
    part = draft.part
    return Plane(
        layer=part.layer,
        part=part.name,
        dtype=part.dtype,
        heads=draft.heads,
        channels=part.channels,
        tensor=tensor,
        offset=draft.offset,
        strides=Strides(page, *(draft.strides[axis] for axis in "nhd")),
        group=draft.group,
        scale=scales.get((part.layer, part.name), 1.0),
    )
