"""A pool of blocks, and the checks of its layout against its tensors before a kernel trusts it."""

import os
from collections.abc import Iterable, Sequence
from itertools import accumulate, permutations
from operator import mul
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from kvtransfer import host
from kvtransfer.cache import memfd, views
from kvtransfer.errors import ConfigError, LayoutError
from kvtransfer.layout import Ints, KVLayout, Plane
from kvtransfer.plan.selection import likeness

_ALIGN = 4096


def _torch_dtype(plane: Plane) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, plane.dtype, torch.uint8)
    return dtype


class PagedCache:
    """A pool of KV blocks: a layout, and the tensors that it describes.

    `tensors[i]` holds the planes whose `tensor` is `i`, and its first axis counts blocks. The
    layout is checked against their real sizes and strides. Groups may differ in their number of
    blocks, and `blocks` is the largest. For your own tensors, `from_views` is easier.
    """

    def __init__(self, layout: KVLayout, tensors: Sequence[Tensor]) -> None:
        self.layout = layout
        self.tensors = tuple(tensors)
        _check_tensors(layout, self.tensors)
        self.blocks = max(map(len, self.tensors))
        self.pools = _pool_sizes(layout, self.tensors)
        """How many blocks each group has."""
        self.device = self.tensors[0].device
        self.addresses: Ints = np.array([tensor.data_ptr() for tensor in self.tensors])
        self.sharing = _sharing_groups(layout, self.addresses, self.pools)
        self.file: memfd.SharedFile | None = None
        """What other processes can map, for host memory that `allocate` made."""
        self.pinnable = False
        """Whether that memory may be pinned, so that the GPUs of this host read and write it."""

    @classmethod
    def allocate(
        cls, layout: KVLayout, blocks: int, device: str | torch.device = "cpu"
    ) -> "PagedCache":
        """Allocate a zeroed pool, in one piece of memory that readers on this host can map."""
        if blocks < 1:
            raise ConfigError(f"a pool needs 1 or more blocks, not {blocks}")
        pages = [planes[0].strides.block for planes in layout.tensors.values()]
        spans = [-(-blocks * page // _ALIGN) * _ALIGN for page in pages]
        memory, file = allocate_bytes(sum(spans), device, "use fewer blocks")
        pieces = zip(memory.split(spans), pages, strict=True)
        cache = cls(layout, [piece[: blocks * page].view(blocks, page) for piece, page in pieces])
        cache.file = file
        return cache

    @classmethod
    def from_views(
        cls,
        model: str | os.PathLike[str] | KVLayout,
        layers: views.Layers,
        *,
        axes: views.Axes,
        **options: Unpack[views.Options],
    ) -> "PagedCache":
        """Wrap your own tensors without a copy. The layout comes from their real strides.

        Args:
            model: A hub name or a folder, or a layout that says what this rank caches.
            layers: This rank's layers in order, each as `{"k": k, "v": v}` or `{"latent": kv}`.
            axes: The views' axes, such as "block slot head channel", or a dict of that by part.
                An axis of size 1 may be left out. "token" is block and slot in one axis.
            options: As for `KVLayout.from_model`. `dtype` and `block_size` default to the views'.
        """
        return cls(*views.locate(model, layers, axes, options))

    def view(self, layer: int, part: str) -> Tensor:
        """Return one plane as `[blocks, block_size, heads, channels]`, whatever its order."""
        if (layer, part) not in self.layout.index:
            raise LayoutError(f"this rank holds no part {part!r} of layer {layer}")
        plane = self.layout.planes[self.layout.index[layer, part]]
        tensor, size = self.tensors[plane.tensor], self.layout.groups[plane.group].block_size
        start = tensor.storage_offset() * tensor.element_size() + plane.offset
        if any(number % plane.itemsize for number in (start, *plane.strides)):
            raise LayoutError(f"{plane} is not aligned to its dtype, so torch cannot view it")
        return torch.empty(0, dtype=_torch_dtype(plane), device=self.device).set_(
            tensor.untyped_storage(),
            start // plane.itemsize,
            (len(tensor), size, len(plane.heads), plane.channels),
            [stride // plane.itemsize for stride in plane.strides],
        )


def allocate_bytes(
    size: int, where: str | torch.device, remedy: str
) -> tuple[Tensor, memfd.SharedFile | None]:
    """Allocate zeros, on the host in a memfd. If they do not fit, the error gives `remedy`."""
    device = torch.device(where)
    too_big = f"a pool of {size / 2**30:.1f} GiB does not fit on {device}; {remedy}"
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"device {device} was asked for, but torch sees no CUDA device")
    if device.type == "cpu":
        if size > host.free_memory():
            raise ConfigError(too_big)
        if memfd.SUPPORTED:
            file = memfd.SharedFile(size)
            return torch.frombuffer(file.map(), dtype=torch.uint8), file
    try:
        return torch.zeros(size, dtype=torch.uint8, device=device), None
    except torch.OutOfMemoryError as error:
        raise ConfigError(too_big) from error


def _check_tensors(layout: KVLayout, tensors: Sequence[Tensor]) -> None:
    for number, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor.ndim < 2 or not tensor.numel():
            raise LayoutError(f"tensor {number} must be a torch tensor of [blocks, ...]")
    if len(tensors) != len(layout.tensors):
        real = sum(tensor[0].nbytes for tensor in tensors)
        raise LayoutError(
            f"the layout declares {len(layout.tensors)} tensors with "
            f"{layout.bytes_per_block:,} bytes per block in all, "
            f"but {len(tensors)} were given, with {real:,} bytes per block"
        )
    first = tensors[0]
    if first.device.type not in ("cpu", "cuda"):
        raise LayoutError(f"the tensors are on {first.device}; only cpu and cuda are supported")
    for number, tensor in enumerate(tensors):
        if tensor.device != first.device:
            raise LayoutError(
                f"tensor {number} is on {tensor.device}, but tensor 0 is on {first.device}"
            )
        _check_size(layout, number, tensor)
        for plane in layout.tensors[number]:
            _check_plane(plane, layout.groups[plane.group].block_size, tensor)
        _check_order(layout, number, tensor[0])


def _pool_sizes(layout: KVLayout, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Count each group's blocks. One whose planes are all on other ranks takes any block."""
    firsts: dict[int, int] = {}
    for plane in layout.planes:
        ours, first = plane.tensor, firsts.setdefault(plane.group, plane.tensor)
        if len(tensors[ours]) != len(tensors[first]):
            raise LayoutError(
                f"tensor {ours} has {len(tensors[ours])} blocks, but tensor {first} of the same "
                f"group has {len(tensors[first])}"
            )
    sizes = {group: len(tensors[first]) for group, first in firsts.items()}
    return tuple(sizes.get(group, max(sizes.values())) for group in range(len(layout.groups)))


def _sharing_groups(
    layout: KVLayout, addresses: Ints, pools: Sequence[int]
) -> set[tuple[int, int]]:
    """Return the pairs of groups whose equal block ids are the same memory.

    Within one group, sharing is refused.
    """
    pairs, reaching = set(), list[tuple[int, Plane]]()
    for plane in sorted(layout.planes, key=lambda plane: addresses[plane.tensor] + plane.offset):
        start = addresses[plane.tensor] + plane.offset
        reaching = [(end, other) for end, other in reaching if end > start]
        for _, other in reaching:
            if other.group == plane.group:
                raise LayoutError(f"{other} and {plane} overlap; was one tensor passed twice?")
            if pools[other.group] == pools[plane.group]:
                pairs.add((other.group, plane.group))
        reaching.append((start + plane.dense(layout.groups[plane.group].block_size), plane))
    return pairs


def _check_size(layout: KVLayout, number: int, tensor: Tensor) -> None:
    planes, real = layout.tensors[number], tensor[0].nbytes
    plane, declared = planes[0], layout.extent(number, blocks=1)
    # The tensor's shape may or may not include the padding at the end of a page.
    if not declared <= real <= plane.strides.block:
        parts = " and ".join(dict.fromkeys(plane.part for plane in planes))
        raise LayoutError(
            f"tensor {number} is declared as {declared:,} bytes per block ({parts}: "
            f"{layout.groups[plane.group].block_size} tokens x {len(plane.heads)} heads x "
            f"{plane.channels} of {plane.dtype}), but really has {real:,} bytes per block "
            f"({list(tensor.shape[1:])} of {tensor.dtype}); declare the layout that the engine uses"
        )
    stride = tensor.stride(0) * tensor.element_size()
    if len(tensor) > 1 and stride != plane.strides.block:
        raise LayoutError(
            f"tensor {number} is declared with blocks {plane.strides.block:,} bytes apart, "
            f"but they really are {stride:,} bytes apart; declare its padding or its order"
        )
    block = tensor[0]
    if not block.permute(sorted(range(block.ndim), key=block.stride, reverse=True)).is_contiguous():
        raise LayoutError(
            f"a block of tensor {number} has gaps (strides {block.stride()}); "
            "pass the whole tensor, and describe the part in use with strides"
        )


def _check_plane(plane: Plane, block_size: int, tensor: Tensor) -> None:
    if tensor.dtype == torch.uint8:  # Raw bytes say nothing more.
        return
    if tensor.dtype != getattr(torch, plane.dtype, None):
        raise LayoutError(
            f"{plane} is declared as {plane.dtype}, but its tensor is {tensor.dtype}; "
            "declare that dtype, or view a tensor of mixed dtypes as torch.uint8"
        )
    # NHD and HND are the same size. Only the stride of the tokens' axis tells them apart.
    axes = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
    strides = [stride * plane.itemsize for size, stride in axes if size == block_size > 1]
    if tensor.ndim >= 4 and strides and not plane.opaque and plane.strides.slot not in strides:
        raise LayoutError(
            f"{plane} is declared with tokens {plane.strides.slot:,} bytes apart, but in its "
            f"tensor {list(tensor.shape)} they are {strides[0]:,} bytes apart; declare the other "
            "order, or pass tensor.flatten(1) if its shape does not describe its memory"
        )


def _check_order(layout: KVLayout, number: int, block: Tensor) -> None:
    """Refuse a block whose shape has the declared axes, but in another order in memory.

    Any other shape proves nothing. Nor does that of a transposed page, which is often nominal.
    """
    first, *_ = planes = layout.tensors[number]
    nominal = first.opaque or first.strides.channel > first.strides.slot
    if nominal or block.itemsize != first.itemsize or len({*map(likeness, planes)}) > 1:
        return
    layers = [plane.offset for plane in planes if plane.part == first.part]
    parts = [plane.offset for plane in planes if plane.layer == first.layer]
    counts = len(layers), len(parts), layout.groups[first.group].block_size, len(first.heads)
    sizes = dict(zip("lpnhd", (*counts, first.channels), strict=True))
    steps = [(max(at) - min(at)) // max(len(at) - 1, 1) for at in (layers, parts)]
    strides = dict(zip("lpnhd", (*steps, *first.strides[1:]), strict=True))
    declared = sorted((axis for axis in sizes if sizes[axis] > 1), key=lambda axis: -strides[axis])
    real = [block.size(axis) for axis in sorted(range(block.ndim), key=block.stride, reverse=True)]

    def edges(order: Iterable[str]) -> list[int]:
        return list(accumulate((sizes[axis] for axis in order), mul, initial=1))

    shown = set(accumulate(real, mul, initial=1))
    if shown <= set(edges(declared)) or block.numel() != edges(declared)[-1]:
        return
    for order in permutations(declared):
        # A shape may merge axes, as [slots, heads * channels] does, if it shows the slots alone.
        needed = edges(order)[order.index("n") :][:2] if "n" in order else edges(order)
        if set(needed) <= shown <= set(edges(order)):
            raise LayoutError(
                f"a block of tensor {number} is declared in the order {''.join(declared)}, as "
                f"{[sizes[axis] for axis in declared]}, but lies in memory as {real}, which is "
                f"{''.join(order)}; declare that order, use PagedCache.from_views, or pass "
                "tensor.flatten(1) if its shape does not describe its memory"
            )
