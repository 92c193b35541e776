"""A pool of blocks: a layout together with the tensors that it describes."""

import os
from collections.abc import Sequence
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from kvtransfer import host
from kvtransfer.cache import memfd, views
from kvtransfer.cache.registration import check_tensors, sharing_groups
from kvtransfer.errors import ConfigError, LayoutError
from kvtransfer.layout import Ints, KVLayout, Plane

_ALIGN = 4096


def _torch_dtype(plane: Plane) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, plane.dtype, torch.uint8)
    return dtype


class PagedCache:
    """`tensors[i]` holds the planes whose `tensor` is `i`, and its first axis counts blocks.

    The layout is checked against the tensors' real sizes and strides.
    """

    def __init__(self, layout: KVLayout, tensors: Sequence[Tensor]) -> None:
        self.layout = layout
        self.tensors = tuple(tensors)
        check_tensors(layout, self.tensors)
        self.blocks = len(self.tensors[0])
        self.device = self.tensors[0].device
        self.addresses: Ints = np.array([tensor.data_ptr() for tensor in self.tensors])
        self.sharing = sharing_groups(layout, self.addresses)
        self.file: memfd.SharedFile | None = None
        """What other processes can map, for host memory that `allocate` made."""

    @classmethod
    def allocate(
        cls, layout: KVLayout, blocks: int, device: str | torch.device = "cpu"
    ) -> "PagedCache":
        """A zeroed pool, in one allocation that readers on this host can map."""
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
        """One plane as `[blocks, block_size, heads, channels]`, however it lies in memory."""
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
            (self.blocks, size, len(plane.heads), plane.channels),
            [stride // plane.itemsize for stride in plane.strides],
        )


def allocate_bytes(
    size: int, where: str | torch.device, remedy: str
) -> tuple[Tensor, memfd.SharedFile | None]:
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
