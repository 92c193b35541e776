"""Where a pull's bytes land. Nothing writes to the destination's blocks except through here."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from ctypes import c_int64
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from kvtransfer.cache import PagedCache
from kvtransfer.kernels import Kernel, kernel_for
from kvtransfer.kernels.convert import Encoding, convert
from kvtransfer.layout import Ints
from kvtransfer.native import jobs, status
from kvtransfer.native.tiles import flatten
from kvtransfer.plan import Copy, End, Joiner, Move, Runs, Selection
from kvtransfer.transport.progress import Loop
from kvtransfer.transport.workers import Job, Workers

_CONVERT_BYTES = 4 << 20
"""The most that one conversion should take in. Its float32 temporaries are a few times that."""
_LANE_TILES = 8
"""The tiles that are worth waking one more thread for."""


class Outcome(Protocol):
    """What a transport knows of its pull."""

    ended: c_int64
    """Is 1 once the pull has ended, for native code to read."""

    def check(self) -> None:
        """Raise if the pull has ended."""

    def writing(self) -> AbstractContextManager[None]:
        """Hold this around every write. It refuses once the pull has ended, which waits for it."""

    def fail(self, error: BaseException) -> None:
        """End the pull, for a transport that cannot raise because a write is still in flight."""


@dataclass(frozen=True)
class Destination:
    """A pool, and the threads that write to it."""

    cache: PagedCache
    kernel: Kernel
    loop: Loop
    workers: Workers
    torch_thread: Executor
    """One thread for torch's work, so that the temporaries of conversions stay bounded."""

    @staticmethod
    def start(opened: ExitStack, cache: PagedCache, threads: int | None) -> "Destination":
        """Start the threads, which end when `opened` closes."""
        kernel = opened.enter_context(closing(kernel_for(cache.device, threads)))
        torch_thread = ThreadPoolExecutor(1, "kvtransfer-torch", kernel.attach_thread)
        opened.callback(torch_thread.shutdown)
        loop = opened.enter_context(closing(Loop(kernel.attach_thread)))
        workers = opened.enter_context(closing(Workers(kernel, loop)))
        opened.callback(loop.close)  # It ends first, since its last tasks may need the workers.
        return Destination(cache, kernel, loop, workers, torch_thread)


def pack(selection: Selection, runs: Runs, source: End, address: int) -> Copy:
    """Return the copy that gathers `source` into a dense buffer."""
    packed = End.packed(address, len(selection), runs.counts, selection.row)
    return Copy(source, packed, runs.counts, selection.row)


def gather(kernel: Kernel, selection: Selection, runs: Runs, source: End, pid: int = 0) -> Tensor:
    """Gather `source` into a new tensor on the device. Call it inside `kernel.stream()`."""
    packed = torch.empty(selection.nbytes(runs), dtype=torch.uint8, device=kernel.device)
    kernel.run([pack(selection, runs, source, packed.data_ptr())], pid)
    return packed


@dataclass
class Sink:
    """Writes one source rank's bytes into a pull's blocks, and converts them if they need it."""

    to: Destination
    tables: Sequence[Ints]
    pull: Outcome
    narrows: bool = False
    """Whether there is a wire, and the source can convert before it."""
    digest: Callable[[Tensor], bytes] | None = None
    digests: dict[Move, bytes] = field(default_factory=dict)
    """With `digest`, that of the source's bytes for each move that is converted here."""

    async def read(
        self, moves: Sequence[Move], joiner: Joiner, tables: Sequence[Ints], pid: int = 0
    ) -> None:
        """Land moves from a pool that this device can address, or from that process's memory."""
        joined = joiner.join(moves, tables, self.tables)
        if copies := [copy for _, copies in joined for copy in copies]:
            await self.copy(copies, pid)
        for move in moves:
            for chunk in move.chunks(_CONVERT_BYTES) if move.converts else ():
                await self._convert(chunk, chunk.src.locate(chunk.runs, joiner.src, tables), pid)

    def converts_at_source(self, move: Move) -> bool:
        """Whether the source converts a move, as it does where that leaves fewer bytes to send."""
        return self.narrows and move.dst.row.nbytes < move.src.row.nbytes

    def sent(self, move: Move) -> Selection:
        """Return the side of a move in whose dtype its source packs it."""
        return move.dst if self.converts_at_source(move) else move.src

    async def unpack(self, move: Move, address: int) -> None:
        """Land a move that its source has packed, from memory that this device can address."""
        sent = self.sent(move)
        source = End.packed(address, len(sent), move.runs.counts, sent.row)
        if move.converts and sent is move.src:
            await self._convert(move, source, 0)
        else:
            await self.copy([self.toward(move, source)])

    async def copy(self, copies: Sequence[Copy], pid: int = 0) -> None:
        await self.run(jobs.COPY, *flatten(copies, self.to.kernel.tile_bytes), pid)

    async def run(self, kind: int, flat: bytes, tiles: int, pid: int = 0) -> int:
        """Run a job that needs no connection, and return its total."""
        lanes = [(0, 0)] * min(-(-tiles // _LANE_TILES), self.to.kernel.threads)
        job = Job(self.pull.ended, lanes, flat, kind=kind, tiles=tiles, pid=pid)
        async with self.to.workers.room:
            with self.pull.writing():
                await self.to.workers.submit(job)
        status.check(job.fields.status, f"process {pid}")
        return job.fields.total

    def toward(self, move: Move, source: End) -> Copy:
        """Return the copy from `source` to the move's place in the pull's blocks."""
        target = move.dst.locate(move.runs, self.to.cache.addresses, self.tables)
        return Copy(source, target, move.runs.counts, move.dst.row)

    async def _convert(self, move: Move, source: End, pid: int) -> None:
        await self.to.loop.offload(
            self.to.torch_thread, partial(self._converted, move, source, pid)
        )

    def _converted(self, move: Move, source: End, pid: int) -> None:
        self.pull.check()
        kernel = self.to.kernel
        with kernel.stream():
            packed = gather(kernel, move.src, move.runs, source, pid)
            if self.digest is not None:
                self.digests[move] = self.digest(packed)
            packed = convert(packed, Encoding.of(move.src), Encoding.of(move.dst))
            source = End.packed(packed.data_ptr(), len(move.dst), move.runs.counts, move.dst.row)
            with self.pull.writing():
                kernel.run([self.toward(move, source)])
