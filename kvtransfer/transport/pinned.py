"""Between a GPU and a store's memory on one host, with the GPU's kernel doing the one copy.

A GPU that reads the store pins its own mapping of that memory. A store that reads a GPU pins the
memory itself, and runs the kernel on that GPU, so no other process ever writes to the store.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial

import torch

from kvtransfer.errors import TransportUnavailableError
from kvtransfer.kernels import kernel_for
from kvtransfer.kernels.driver import DriverError, driver_of
from kvtransfer.plan import Copy, Joiner, Move
from kvtransfer.transport.sink import Sink, pack
from kvtransfer.transport.table import Claim

_STEP_BYTES = 256 << 20
"""The most that one call pins. An engine's launches wait for the driver meanwhile."""
_CONVERT_BYTES = 4 << 20

_users, _lock = Counter[int](), threading.Lock()
"""How many links use each pinned step, by its address. The driver pins it only once."""


@contextmanager
def pinned(gpu: int, address: int, size: int, writable: bool) -> Iterator[None]:
    """Keep host memory pinned during the block."""
    driver = driver_of(gpu)

    def unpin(start: int) -> None:
        with _lock, suppress(DriverError):  # A context that has failed has nothing pinned.
            _users[start] -= 1
            if not _users[start]:
                with driver:
                    driver.unpin(start)

    with ExitStack() as steps:
        for start in range(address, address + size, _STEP_BYTES):
            with _lock:
                try:
                    if not _users[start]:
                        with driver:
                            driver.pin(start, min(_STEP_BYTES, address + size - start), writable)
                except DriverError as error:
                    raise TransportUnavailableError(
                        f"the store's memory cannot be pinned for the GPU ({error})"
                    ) from error
                _users[start] += 1
            steps.callback(unpin, start)
        yield


@cache
def uuid_of(gpu: int) -> str:
    return str(torch.cuda.get_device_properties(gpu).uuid)


class GpuReader:
    """Copies from one GPU into pinned host memory, until `opened` closes."""

    def __init__(self, opened: ExitStack, uuid: str) -> None:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
        if (gpu := next((each for each in gpus if uuid_of(each) == uuid), None)) is None:
            raise TransportUnavailableError(
                "its pool is on a GPU that this process cannot use; give the store that GPU and a "
                "CUDA build of torch"
            )
        self.device = torch.device("cuda", gpu)
        try:
            self._kernel = opened.enter_context(closing(kernel_for(self.device, 1)))
        except (RuntimeError, ImportError, DriverError) as error:
            raise TransportUnavailableError(f"its GPU cannot run our kernel: {error}") from error
        attach = self._kernel.attach_thread
        self._thread = opened.enter_context(ThreadPoolExecutor(1, "kvtransfer-gpu", attach))

    async def read(self, joiner: Joiner, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
        def run(copies: Sequence[Copy]) -> None:
            with sink.pull.writing():
                self._kernel.run(copies)

        offload = partial(sink.to.loop.offload, self._thread)
        joined = joiner.join(moves, claim.tables, sink.tables)
        await offload(partial(run, [copy for _, copies in joined for copy in copies]))
        for move in moves:
            for chunk in move.chunks(_CONVERT_BYTES) if move.converts else ():
                staging = await offload(partial(self._kernel.staging, chunk.nbytes))
                source = chunk.src.locate(chunk.runs, joiner.src, claim.tables)
                await offload(
                    partial(run, [pack(chunk.src, chunk.runs, source, staging.data_ptr())])
                )
                await sink.unpack(chunk, staging.data_ptr())
