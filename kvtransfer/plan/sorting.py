"""Pair a copy's blocks by address instead of by token, and put them in order afterwards.

Each pool hands out its blocks in stretches, but one may ascend where the other descends. Then no
two blocks are neighbours on both sides. Paired by address they are, and what lands in the wrong
blocks of the same request takes a GPU far less time to move than a descriptor for each block.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from kvtransfer.plan.copy import Copy, End


def by_address(copies: Iterable[Copy], scratch_bytes: int) -> tuple[list[Copy], list[Copy]]:
    """Return the copies with their runs paired by address, and the shuffles that must follow.

    Both write only what the given copies write. Run the shuffles by way of `through_scratch`.
    """
    reads, shuffles = [], []
    for copy in (slab for whole in copies for slab in whole.slabs(scratch_bytes)):
        # Only runs of one length can take each other's place.
        theirs, ours = (np.lexsort((end.runs, copy.counts)) for end in (copy.src, copy.dst))
        landed = replace(copy.dst, runs=copy.dst.runs[ours][np.argsort(theirs)])
        reads.append(replace(copy, dst=landed))
        if not np.array_equal(theirs, ours):
            shuffles.append(replace(copy, src=landed))
    return reads, shuffles


def through_scratch(shuffles: Iterable[Copy], address: int, scratch_bytes: int) -> Iterator[Copy]:
    """Copies that shuffle in place, some whole planes at a time. Run them in this order."""
    for part in (part for shuffle in shuffles for part in shuffle.parts(scratch_bytes)):
        scratch = End.packed(address, len(part.src.planes), part.counts, part.row)
        yield replace(part, dst=scratch)
        yield replace(part, src=scratch)
