"""Where a pull's bytes land. Nothing writes to the destination's blocks except through here."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from kvtransfer.cache import PagedCache
from kvtransfer.kernels import Kernel
from kvtransfer.kernels.convert import convert
from kvtransfer.layout import Ints
from kvtransfer.plan import Copy, End, Joiner, Move, Runs, Selection, batches

_STEP_BYTES = 512 << 20
"""The most bytes in one write, and so the most that a cancelled pull has to drain."""
_CONVERT_BYTES = 4 << 20
"""The most that one conversion should take in. Its float32 temporaries are a few times that."""

_converting = threading.Lock()  # One at a time, so that the temporaries stay bounded.


def pack(selection: Selection, runs: Runs, source: End, address: int) -> Copy:
    """Return the copy that gathers `source` into a dense buffer."""
    packed = End.packed(address, len(selection), runs.counts, selection.row)
    return Copy(source, packed, runs.counts, selection.row)


def staging(size: int, device: torch.device) -> Tensor:
    """Allocate host memory that the device's kernel can address. Freed buffers are reused."""
    if device.type == "cuda":
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    # torch would align it, and glibc does not reuse an aligned buffer.
    return torch.from_numpy(np.empty(size, np.uint8))


def digest(packed: Tensor) -> bytes:
    return xxhash.xxh3_64_digest(packed.cpu().numpy().data)


@dataclass(frozen=True)
class Sink:
    """Writes one pull's bytes into its blocks, and converts them if the dtypes differ."""

    cache: PagedCache
    kernel: Kernel
    tables: Sequence[Ints]
    writing: Callable[[], AbstractContextManager[None]]
    """Held around every write. It refuses once the pull has ended, which waits for it."""
    check: Callable[[], None]
    """Raises once the pull has ended, and renews its leases when they are due."""
    fail: Callable[[BaseException], None]
    """Ends the pull, for a transport that cannot raise because a write is still in flight."""
    converted: dict[Move, bytes] | None = None
    """If given, it gets the digest of the source's bytes for each move that is converted."""

    def read(self, moves: Sequence[Move], joiner: Joiner, tables: Sequence[Ints]) -> None:
        """Land moves from a pool that this device can address. `tables` are the source's."""
        joined = joiner.join(moves, tables, self.tables)
        for batch in batches((copy for _, copies in joined for copy in copies), _STEP_BYTES):
            self.copy(batch)
        for move in moves:
            for chunk in move.chunks(_CONVERT_BYTES) if move.converts else ():
                self.land(chunk, chunk.src.locate(chunk.runs, joiner.src, tables))

    def unpack(self, move: Move, address: int) -> None:
        """Land a move whose source was packed into memory that this device can address."""
        self.land(move, End.packed(address, len(move.src), move.runs.counts, move.src.row))

    def land(self, move: Move, source: End) -> None:
        """Land a move from where its source lies, and convert it if need be."""
        if not move.converts:
            self.copy([self._toward(move, source)])
            return
        self.check()
        with _converting, self.kernel.stream():
            packed = torch.empty(move.nbytes, dtype=torch.uint8, device=self.cache.device)
            self.kernel.run([pack(move.src, move.runs, source, packed.data_ptr())])
            if self.converted is not None:
                self.converted[move] = digest(packed)
            packed = convert(packed, move.src, move.dst)
            source = End.packed(packed.data_ptr(), len(move.dst), move.runs.counts, move.dst.row)
            with self.writing():
                self.kernel.run([self._toward(move, source)])

    def copy(self, copies: Sequence[Copy]) -> None:
        self.check()
        with self.writing():
            self.kernel.run(copies)

    def _toward(self, move: Move, source: End) -> Copy:
        target = move.dst.locate(move.runs, self.cache.addresses, self.tables)
        return Copy(source, target, move.runs.counts, move.dst.row)
