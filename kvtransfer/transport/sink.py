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
from kvtransfer.plan import Copy, End, Move, Runs, Selection

_STEP_BYTES = 512 << 20
"""A cancelled pull drains after at most this much copying."""
_CONVERT_BYTES = 4 << 20
"""The most that one conversion should take in. Its float32 temporaries are a few times that."""

_converting = threading.Lock()  # One at a time, so that the temporaries stay bounded.


def pack(selection: Selection, runs: Runs, source: End, address: int) -> Copy:
    """The copy that gathers `source` into a dense buffer."""
    packed = End.packed(address, len(selection), runs.counts, selection.row)
    return Copy(source, packed, runs.counts, selection.row)


def staging(size: int, device: torch.device) -> Tensor:
    """Host memory that the device's kernel can address. A buffer that was freed is reused."""
    if device.type == "cuda":
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    # torch would align it, and glibc does not reuse an aligned buffer.
    return torch.from_numpy(np.empty(size, np.uint8))


def digest(packed: Tensor) -> bytes:
    return xxhash.xxh3_64_digest(packed.cpu().numpy().data)


@dataclass(frozen=True)
class Sink:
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

    def read(self, moves: Sequence[Move], addresses: Ints, tables: Sequence[Ints]) -> None:
        """Land moves from a pool that this device can address."""
        step, size = list[tuple[Move, End]](), 0
        for move in moves:
            for chunk in move.chunks(_CONVERT_BYTES if move.converts else _STEP_BYTES):
                if size + chunk.nbytes > _STEP_BYTES:
                    self.copy(step)
                    step, size = [], 0
                step.append((chunk, chunk.src.locate(chunk.runs, addresses, tables)))
                size += chunk.nbytes
        self.copy(step)

    def copy(self, moves: Sequence[tuple[Move, End]]) -> None:
        """Land moves, each from where its source lies."""
        self.check()
        direct = [self.toward(move, source) for move, source in moves if not move.converts]
        with self.writing():
            self.kernel.run(direct)
        for move, source in moves:
            if move.converts:
                self.check()
                with _converting, self.kernel.stream():
                    packed = torch.empty(move.nbytes, dtype=torch.uint8, device=self.cache.device)
                    self.kernel.run([pack(move.src, move.runs, source, packed.data_ptr())])
                    if self.converted is not None:
                        self.converted[move] = digest(packed)
                    converted = convert(packed, move.src, move.dst)
                    self._scatter(move, converted)

    def unpack(self, move: Move, address: int) -> None:
        """Land a move whose source was packed into memory that this device can address."""
        self.copy([(move, End.packed(address, len(move.src), move.runs.counts, move.src.row))])

    def _scatter(self, move: Move, packed: Tensor) -> None:
        source = End.packed(packed.data_ptr(), len(move.dst), move.runs.counts, move.dst.row)
        with self.writing():
            self.kernel.run([self.toward(move, source)])

    def toward(self, move: Move, source: End) -> Copy:
        """The copy from there into the pull's blocks. Run it only inside `writing`."""
        target = move.dst.locate(move.runs, self.cache.addresses, self.tables)
        return Copy(source, target, move.runs.counts, move.dst.row)
