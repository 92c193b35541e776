"""Where every byte of one rank's cache lies."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray

from kvtransfer.errors import LayoutError
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer.model.dtypes import ITEMSIZE, dtype_name
from kvtransfer.model.families import Part, parts_of, size_of
from kvtransfer.model.fingerprint import fields_of
from kvtransfer.model.quantisation import served_dtype

if TYPE_CHECKING:
    from kvtransfer.layout.arrange import Arrangement

Ints = NDArray[np.int64]
_Position = TypeVar("_Position", int, Ints)

# Keeps every address that a layout can produce far inside int64.
_MAX_BYTES = 1 << 46


class Strides(NamedTuple):
    """Bytes from one block, slot, head or channel to the next."""

    block: int
    slot: int
    head: int
    channel: int


@dataclass(frozen=True)
class Group:
    """How tokens map to the rows of the planes that share a block table."""

    block_size: int
    """The rows in a block. A row is one token, unless the group is compressed."""
    _: KW_ONLY
    interleave: int = 1
    """Tokens go to `ranks` ranks in turn, this many at a time."""
    ranks: int = 1
    rank: int = 0
    window: int | None = None
    """A token attends to this many tokens, itself included."""
    state: bool = False
    """One row of recurrent state, valid after exactly the offered tokens."""
    chunk: int | None = None
    """Tokens are cut into chunks of this many, and a token attends only within its own."""
    compression: int = 1
    """A row sums up this many tokens, and exists once the last of them does."""

    def __post_init__(self) -> None:
        for name in ("block_size", "interleave", "ranks", "window", "chunk", "compression"):
            value = getattr(self, name)
            if value is not None and not 1 <= value < 1 << 31:
                raise LayoutError(f"{name} is {value}; it must be from 1 to 2**31 - 1")
        if not 0 <= self.rank < self.ranks:
            raise LayoutError(f"rank {self.rank} is not among the group's {self.ranks} ranks")
        if self.state and (self.block_size, self.ranks, self.window) != (1, 1, None):
            raise LayoutError("a state group has block_size 1, one rank and no window")
        if sum(map(bool, (self.state, self.window, self.chunk, self.compression > 1))) > 1:
            raise LayoutError(f"{self} may have only one of state, window, chunk and compression")
        if self.compression > 1 and self.ranks > 1:
            raise LayoutError(
                f"compressed rows cannot be dealt out to {self.ranks} ranks; use a dcp of 1"
            )

    def owner(self, token: _Position) -> _Position:
        """The rank that holds a token."""
        return token // self.interleave % self.ranks

    def row(self, token: _Position) -> _Position:
        """A token's row on the rank that holds it."""
        if self.ranks == 1:
            return token if self.compression == 1 else token // self.compression
        if self.interleave == 1:  # The usual case, and a remainder is slow.
            return token // self.ranks
        return token // (self.interleave * self.ranks) * self.interleave + token % self.interleave

    def token(self, row: _Position) -> _Position:
        """The first token in a row of this rank."""
        if self.ranks == 1:
            return row if self.compression == 1 else row * self.compression
        if self.interleave == 1:
            return row * self.ranks + self.rank
        turn = row // self.interleave * self.ranks + self.rank
        return turn * self.interleave + row % self.interleave

    def rows(self, tokens: int) -> int:
        """How many rows of this rank the first `tokens` tokens fill."""
        if self.state:
            return min(tokens, 1)
        turns, rest = divmod(tokens // self.compression, self.interleave * self.ranks)
        mine = min(max(rest - self.rank * self.interleave, 0), self.interleave)
        return turns * self.interleave + mine

    def blocks(self, tokens: int) -> int:
        """How long this rank's block table is for `tokens` tokens."""
        return -(-self.rows(tokens) // self.block_size)

    def live(self, start: int, stop: int) -> range:
        """Those of tokens [start, stop) that token `stop` attends to. State counts as token 0."""
        if self.state:
            return range(1 if start < stop else 0)
        if self.chunk:
            return range(max(start, stop - stop % self.chunk), stop)
        return range(start if self.window is None else max(start, stop - self.window + 1), stop)


@dataclass(frozen=True)
class Plane:
    """One kind of bytes in one layer, such as K, V or the MLA latent.

    A value lies at `offset` plus its (block, slot, head - heads.start, channel) times `strides`,
    counted from the start of tensor number `tensor`.
    """

    layer: int
    part: str
    dtype: str
    heads: range
    """Which of the model's heads this rank holds."""
    channels: int
    tensor: int
    offset: int
    strides: Strides
    _: KW_ONLY
    group: int = 0
    scale: float = 1.0
    """A stored value times the scale is the real value."""
    opaque: str = ""
    """Names an order inside the page that strides cannot express. Such pages move whole."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        object.__setattr__(self, "strides", Strides(*self.strides))
        if not self.heads or self.heads.step != 1 or self.heads.start < 0 or self.channels < 1:
            raise LayoutError(
                f"{self} has heads {self.heads} of {self.channels} channels; "
                "it needs a run of one or more heads, and one or more channels"
            )
        numbers = (self.layer, self.tensor, self.group, self.offset, *self.strides)
        if not all(0 <= number < _MAX_BYTES for number in numbers):
            raise LayoutError(f"{self} has a negative or huge index, offset or stride")
        if not 0 < self.scale < float("inf"):
            raise LayoutError(f"{self} has scale {self.scale}; it must be positive and finite")

    def __str__(self) -> str:
        return f"layer {self.layer}'s {self.part}"

    @property
    def key(self) -> tuple[int, str]:
        return self.layer, self.part

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def row_bytes(self) -> int:
        """Bytes per row, without padding."""
        return len(self.heads) * self.channels * self.itemsize

    def axes(self, block_size: int) -> list[tuple[int, int]]:
        """The (stride, size) of each axis inside a block, innermost first."""
        sizes = (block_size, len(self.heads), self.channels)
        return sorted(axis for axis in zip(self.strides[1:], sizes, strict=True) if axis[1] > 1)

    def dense(self, block_size: int) -> int:
        """How many bytes from its offset on are all this plane's."""
        dense = self.itemsize
        for stride, size in self.axes(block_size):
            dense *= size if stride == dense else 1
        return dense

    def end(self, block_size: int) -> int:
        """The offset just past this plane's last byte in block 0."""
        last = sum(stride * (size - 1) for stride, size in self.axes(block_size))
        return self.offset + last + self.itemsize


@dataclass(frozen=True)
class KVLayout:
    """The layout of one rank's cache. Use `from_model` or `from_parts`, or declare each plane."""

    model: str
    """The fingerprint of the model. KV moves only between equal fingerprints."""
    groups: tuple[Group, ...]
    planes: tuple[Plane, ...]
    _: KW_ONLY
    replica: int = 0
    """This rank's place among the `replicas` ranks that hold the same bytes."""
    replicas: int = 1
    config: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """The fields behind the fingerprint, as JSON text. They only let a refusal say what differs."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(self.groups))
        object.__setattr__(self, "planes", tuple(self.planes))
        if not self.planes or len(self.index) != len(self.planes):
            raise LayoutError("a layout needs one or more planes, each with its own layer and part")
        if not 0 <= self.replica < self.replicas:
            raise LayoutError(f"replica {self.replica} is not among {self.replicas} replicas")
        if set(self.tensors) != set(range(len(self.tensors))):
            raise LayoutError("the planes must number their tensors from 0, without gaps")
        for plane in self.planes:
            self._check(plane)
        for planes in self.tensors.values():
            self._check_apart(planes)

    @staticmethod
    def from_model(
        model: str | os.PathLike[str] | Checkpoint,
        *,
        dtype: object = None,
        revision: str | None = None,
        weights_id: str | None = None,
        served: bool = False,
        **arrangement: "Unpack[Arrangement]",
    ) -> "KVLayout":
        """The layout for a hub name or a folder. The dtype defaults to the model's.

        `revision` pins a hub name. A folder's weights are hashed, unless `weights_id` names them.
        With `served`, it has only the tokens that an engine keeps, and the engine's default dtype.
        """
        from kvtransfer.layout.arrange import arrange

        if not isinstance(model, Checkpoint):
            model = Checkpoint.open(model, revision, weights_id)
        dtype = dtype or (served_dtype(model) if served else model.dtype)
        parts = parts_of(model.config, dtype_name(dtype), served=served)
        layout = arrange("", parts, size_of(model.config)[0], **arrangement)  # Before any hashing.
        return replace(layout, model=model.fingerprint, config=fields_of(model.config))

    @staticmethod
    def from_parts(
        model: str, parts: Iterable[Part], **arrangement: "Unpack[Arrangement]"
    ) -> "KVLayout":
        """The layout for any model, given its fingerprint and what each of its layers caches."""
        from kvtransfer.layout.arrange import arrange

        return arrange(model, list(parts), **arrangement)

    def _check(self, plane: Plane) -> None:
        if plane.group >= len(self.groups):
            raise LayoutError(f"{plane} is in group {plane.group} of {len(self.groups)} groups")
        first = self.tensors[plane.tensor][0]
        if plane.strides.block != first.strides.block:
            raise LayoutError(f"{plane} and {first} share a tensor but not a block stride")
        block_size, covered = self.groups[plane.group].block_size, plane.itemsize
        for stride, size in plane.axes(block_size):
            if stride < covered:
                raise LayoutError(f"the strides of {plane} overlap: {plane.strides}")
            covered += stride * (size - 1)
        if plane.end(block_size) > plane.strides.block:
            raise LayoutError(
                f"{plane} ends at byte {plane.end(block_size):,} of a block, "
                f"but its block stride is {plane.strides.block:,}"
            )
        if plane.opaque and covered != block_size * plane.row_bytes:
            raise LayoutError(f"{plane} is opaque, so its page must have no gaps")

    def _check_apart(self, planes: list[Plane]) -> None:
        """Refuse a forgotten offset, the usual slip. A full proof of no overlap would be costly."""
        for first, second in pairwise(sorted(planes, key=lambda plane: plane.offset)):
            dense = first.dense(self.groups[first.group].block_size)
            if first.group == second.group and second.offset < first.offset + dense:
                raise LayoutError(f"{first} and {second} overlap in tensor {first.tensor}")

    @cached_property
    def index(self) -> dict[tuple[int, str], int]:
        """Each plane's position, by (layer, part)."""
        return {plane.key: position for position, plane in enumerate(self.planes)}

    @cached_property
    def tensors(self) -> dict[int, list[Plane]]:
        tensors: dict[int, list[Plane]] = {}
        for plane in sorted(self.planes, key=lambda plane: plane.tensor):
            tensors.setdefault(plane.tensor, []).append(plane)
        return tensors

    @property
    def bytes_per_block(self) -> int:
        """The memory that one block takes over all tensors, padding included."""
        return sum(planes[0].strides.block for planes in self.tensors.values())

    def extent(self, tensor: int, blocks: int) -> int:
        """How many bytes from a tensor's start a pool of `blocks` blocks can touch."""
        planes = self.tensors[tensor]
        end = max(plane.end(self.groups[plane.group].block_size) for plane in planes)
        return (blocks - 1) * planes[0].strides.block + end
