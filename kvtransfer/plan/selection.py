"""The part of one cache that a copy touches, and the block tables that give it addresses."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvtransfer.errors import CorruptDataError, InvalidRequestError, LeaseLostError
from kvtransfer.layout import Group, Ints, KVLayout, Plane
from kvtransfer.plan.copy import FEW, End, Row, highest, lowest
from kvtransfer.plan.runs import Runs

ABSENT = -1
"""In a block table: these tokens have left the window, and no block holds them."""

Blocks = Sequence[int] | Sequence[Sequence[int]]
"""One block table, or one for each group of the layout."""


def block_tables(
    layout: KVLayout,
    pools: Sequence[int],
    blocks: Blocks,
    tokens: range,
    query: int,
    sharing: Iterable[tuple[int, int]] = (),
) -> tuple[Ints, ...]:
    """Check tables for `tokens`. Entries before them, or before `query`'s window, become absent."""
    stop = tokens.stop
    nested = len(blocks) > 0 and not isinstance(blocks[0], int) and np.ndim(blocks[0]) > 0
    tables = blocks if nested else [blocks] * len(layout.groups)
    if len(tables) != len(layout.groups):
        raise InvalidRequestError(
            f"the layout has {len(layout.groups)} groups, but {len(tables)} block tables were given"
        )
    checked = []
    for group, given, pool in zip(layout.groups, tables, pools, strict=True):
        table = np.asarray(given)
        if table.ndim != 1 or (table.size and table.dtype.kind not in "iu"):
            raise InvalidRequestError("a block table must be a flat list of integers")
        if len(table) < (needed := group.blocks(stop)):
            raise InvalidRequestError(
                f"{stop} tokens need {needed} blocks of {group.block_size}, "
                f"but the block table has {len(table)}"
            )
        table = table[:needed].astype(np.int64)
        first = group.rows(group.live(tokens.start, query).start)
        dead = first // group.block_size if first < group.rows(stop) else len(table)
        _check_ids(table[dead:], pool)
        if dead:
            table[:dead] = ABSENT
        checked.append(table)
    for first, second in sharing:
        if (both := np.intersect1d(checked[first], checked[second]).max(initial=ABSENT)) != ABSENT:
            raise InvalidRequestError(
                f"groups {first} and {second} share memory, so they cannot both use block {both}"
            )
    return tuple(checked)


def absent_tables(layout: KVLayout, tokens: int) -> list[Ints]:
    """Return block tables for so many tokens, with no block in them yet."""
    return [np.full(group.blocks(tokens), ABSENT) for group in layout.groups]


def check_tables(
    layout: KVLayout, pools: Sequence[int], tables: Sequence[Ints], tokens: int
) -> None:
    """Refuse a source's tables unless they are whole and stay inside its pool."""
    lengths = [group.blocks(tokens) for group in layout.groups]
    if [len(table) for table in tables] != lengths or any(
        len(table) and not ABSENT <= lowest(table) <= highest(table) < pool
        for table, pool in zip(tables, pools, strict=True)
    ):
        raise CorruptDataError("the source sent block tables that do not fit its own pool")


def _check_ids(ids: Ints, pool: int) -> None:
    if 0 < len(ids) <= FEW:
        listed = ids.tolist()
        if min(listed) >= 0 and max(listed) < pool and len(set(listed)) == len(listed):
            return
    ids = np.sort(ids)
    if len(ids) and not (ids[0] >= 0 and ids[-1] < pool):
        raise InvalidRequestError(
            f"block {ids[0] if ids[0] < 0 else ids[-1]} is outside the pool of {pool} blocks"
        )
    repeated = ids[1:] == ids[:-1]
    if repeated.any():
        raise InvalidRequestError(f"block {ids[1:][repeated][0]} is twice in one block table")


def likeness(plane: Plane) -> Hashable:
    """Return all of a plane but its start. Planes that agree in this share one loop."""
    return plane.group, plane.dtype, plane.heads, plane.channels, plane.strides, plane.opaque


@dataclass(frozen=True, eq=False)
class Selection:
    """The same heads of several like planes. Equal if they are the same part of one layout."""

    layout: KVLayout
    planes: Ints
    heads: range
    like: Plane
    tensors: Ints
    offsets: Ints
    layers: Ints

    @classmethod
    def of(cls, layout: KVLayout, planes: Sequence[int], heads: range) -> "Selection":
        """Select planes by index, and check the arguments, since a peer may have sent them."""
        if not planes or not all(0 <= index < len(layout.planes) for index in planes):
            raise InvalidRequestError(f"planes must be among the layout's {len(layout.planes)}")
        if len(set(planes)) < len(planes):
            raise InvalidRequestError("a selection names a plane twice")
        chosen = [layout.planes[index] for index in planes]
        like = chosen[0]
        if any(likeness(plane) != likeness(like) for plane in chosen):
            raise InvalidRequestError("the planes of one selection must be alike")
        inside = like.heads.start <= heads.start < heads.stop <= like.heads.stop
        if not inside or (like.opaque and heads != like.heads):
            raise InvalidRequestError(f"{like} holds heads {like.heads}, and cannot give {heads}")
        skip = (heads.start - like.heads.start) * like.strides.head
        tensors = np.array([plane.tensor for plane in chosen])
        offsets = np.array([plane.offset + skip for plane in chosen])
        layers = np.array([plane.layer for plane in chosen])
        return cls(layout, np.array(planes), heads, like, tensors, offsets, layers)

    @cached_property
    def _key(self) -> Hashable:
        return id(self.layout), self.planes.tobytes(), self.heads

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selection) and self._key == other._key

    def __len__(self) -> int:
        return len(self.planes)

    def __getitem__(self, part: slice | Ints) -> "Selection":
        arrays = self.tensors[part], self.offsets[part], self.layers[part]
        return Selection(self.layout, self.planes[part], self.heads, self.like, *arrays)

    @property
    def group(self) -> Group:
        return self.layout.groups[self.like.group]

    @property
    def row(self) -> Row:
        if self.like.opaque:
            return Row(1, self.group.block_size * self.like.row_bytes, 1)
        return Row(len(self.heads), self.like.channels, self.like.itemsize)

    def nbytes(self, runs: Runs) -> int:
        return len(self) * runs.rows * self.row.nbytes

    def starts(self, bases: Ints) -> Ints:
        """Each plane's address in block 0, given where each tensor starts."""
        return bases[self.tensors] + self.offsets

    def slots(self, runs: Runs, tables: Sequence[Ints]) -> tuple[Ints, Ints]:
        """The block and the slot where each run begins, given tables from `block_tables`."""
        pages, slots = runs.pages(self.group)
        blocks = tables[self.like.group][pages]
        if lowest(blocks) < 0:
            raise LeaseLostError(
                f"token {runs.starts[blocks.argmin()]} of {self.like} has left the source's window"
            )
        return blocks, slots

    def locate(self, runs: Runs, bases: Ints, tables: Sequence[Ints]) -> End:
        """The addresses of the runs, given where each tensor starts."""
        strides, (blocks, slots) = self.like.strides, self.slots(runs, tables)
        inner = (0, 0, 1) if self.like.opaque else strides[1:]
        return End(self.starts(bases), blocks * strides.block + slots * strides.slot, *inner)

    def check(self, runs: Runs, tokens: int) -> None:
        """Refuse a peer's runs unless each lies in one block, within the first `tokens` tokens."""
        group, starts, counts = self.group, runs.starts, runs.counts
        if not 0 < len(starts) == len(counts):
            raise InvalidRequestError("a chunk needs runs, each with a start and a count")
        rows = group.row(starts)
        slots = rows % group.block_size
        room = np.minimum(group.block_size - slots, group.rows(tokens) - rows)
        if self.like.opaque:
            room = np.minimum(room, slots == 0)
        held = (starts >= 0) & (starts < tokens) & (group.owner(starts) == group.rank)
        if not (held & (counts > 0) & (counts <= room)).all():
            raise InvalidRequestError("a chunk reaches outside the filled blocks of its lease")
