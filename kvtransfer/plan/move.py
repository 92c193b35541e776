"""What a plan is made of, and how a transport cuts it to the size of its buffers."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvtransfer.plan.runs import Runs
from kvtransfer.plan.selection import Selection

_PLANES_PER_CHUNK = 8
_MAX_RUNS = 1 << 15
"""In one chunk, so that a request for it stays small however short its runs are."""


@dataclass(frozen=True, eq=False)
class Move:
    """Some runs of tokens, from a selection on one source rank to one on the destination."""

    source: int
    src: Selection
    dst: Selection
    converts: bool
    runs: Runs

    @property
    def nbytes(self) -> int:
        """The bytes read from the source."""
        return self.src.nbytes(self.runs)

    def chunks(self, limit: int) -> Iterator["Move"]:
        """The same cells in parts of at most `limit` bytes on either side, or of one row."""
        rows = max(limit // max(self.src.row.nbytes, self.dst.row.nbytes), 1)
        if len(self.src) * self.runs.rows <= rows and len(self.runs) <= _MAX_RUNS:
            yield self
            return
        # Several planes to a chunk fill it evenly, and share one short list of runs.
        share = max(rows // min(len(self.src), _PLANES_PER_CHUNK), 1)
        if len(self.runs) > _MAX_RUNS:
            share = min(share, _MAX_RUNS)
        parts = self.runs.split(share, self.dst.group)
        step = rows // parts[0].rows
        for first in range(0, len(self.src), step):
            src, dst = self.src[first : first + step], self.dst[first : first + step]
            for runs in parts:
                yield Move(self.source, src, dst, self.converts, runs)
