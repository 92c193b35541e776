"""Between processes on one host: the reader maps the source's pool and copies each byte once.

Host memory that we did not allocate cannot be mapped, so the operating system reads it for us.
Between a GPU and a store's memory, pinned.py makes the copy possible.
"""

import ctypes
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from kvtransfer.cache import PagedCache, memfd
from kvtransfer.errors import TransportUnavailableError
from kvtransfer.kernels.driver import Driver, DriverError, driver_of
from kvtransfer.layout import Ints
from kvtransfer.plan import Joiner, Move
from kvtransfer.rpc.v1 import transport_pb2 as pb
from kvtransfer.transport.base import Link, SourceInfo, Transport
from kvtransfer.transport.chunks.port import DataPort
from kvtransfer.transport.pinned import GpuReader, pinned, uuid_of
from kvtransfer.transport.progress import Work
from kvtransfer.transport.sink import Sink
from kvtransfer.transport.table import Claim, MappedTable

_served: dict[str, PagedCache] = {}
"""This process's own sources, by beacon. They need no mapping, and CUDA would refuse one."""


class LocalTransport(Transport):
    name = "local"
    _beacon: memfd.SharedFile | None = None
    """An empty file. A reader that can see it in /proc shares our host, and knows that we live."""

    def serve(self, port: DataPort) -> bytes:
        if not memfd.SUPPORTED:
            raise TransportUnavailableError("it needs Linux")
        endpoint = pb.LocalEndpoint(pid=os.getpid(), leases=port.table.export())
        try:
            _export(self.context.cache, endpoint)
        except DriverError as error:
            raise TransportUnavailableError(
                f"its GPU memory cannot be exported ({error}); allocate the pool without "
                "expandable_segments or cudaMallocAsync in PYTORCH_CUDA_ALLOC_CONF, and under "
                "vLLM without the cumem allocator or the extensible cache"
            ) from error
        self._beacon = memfd.SharedFile(0)
        _served[self._beacon.name] = self.context.cache
        endpoint.beacon.CopyFrom(pb.SharedFile(fd=self._beacon.fd, name=self._beacon.name))
        return endpoint.SerializeToString()

    def connect(self, remote: SourceInfo, endpoint: bytes, named: bool) -> Link:
        source = pb.LocalEndpoint.FromString(endpoint)
        alive = partial(memfd.is_held, source.pid, source.beacon.fd, source.beacon.name)
        if not alive():
            raise TransportUnavailableError(
                "it is on another host, in another PID namespace, or run by another user; "
                "containers on one host need to share their PID and IPC namespaces"
            )
        with ExitStack() as mappings:
            cache, gpu = self.context.cache, None
            if cache.pinnable and source.gpu:
                gpu, memory = GpuReader(mappings, source.gpu), cache.tensors[0].untyped_storage()
                whole = memory.data_ptr(), memory.nbytes()
                mappings.enter_context(pinned(gpu.device.index, *whole, writable=True))
            device = gpu.device if gpu else cache.device
            addresses, pid = _locate(device, remote, source, mappings)
            joiner = Joiner(addresses, cache.addresses)
            read = partial(gpu.read, joiner) if gpu else partial(_read, joiner, pid)
            lasting = device.type == "cuda" and (cache.pinnable or source.pinnable)
            table = None
            if source.HasField("leases"):
                try:
                    table = mappings.enter_context(closing(MappedTable(source.pid, source.leases)))
                except (OSError, ValueError) as error:
                    raise TransportUnavailableError(
                        f"its leases cannot be mapped: {error}"
                    ) from error
            return Link(read, mappings.pop_all().close, alive, table, lasting=lasting)

    def close(self) -> None:
        if self._beacon is not None:
            _served.pop(self._beacon.name, None)
            self._beacon.close()


def _locate(
    device: torch.device, remote: SourceInfo, source: pb.LocalEndpoint, mappings: ExitStack
) -> tuple[Ints, int]:
    """Return each tensor's address, and the process in whose memory that is, or 0 for ours."""
    own = _served.get(source.beacon.name)
    if own is not None and own.device == device:
        layout = replace(remote.layout, model=own.layout.model)  # Its weights may be new.
        if (own.layout, own.pools) != (layout, remote.pools):
            raise TransportUnavailableError("it names a pool of ours, and describes another")
        mappings.callback([own].clear)  # The list keeps the pool's memory until the link closes.
        return own.addresses, 0
    segments = [_map(device, source, segment, mappings) for segment in source.segments]
    addresses = _addresses(remote, segments, source.tensors)
    if not any(segment.HasField("private") for segment in source.segments):
        return addresses, 0
    if failure := _read_byte(source.pid, int(addresses[0])):
        raise TransportUnavailableError(
            f"its pool is private memory, and process_vm_readv is refused ({failure}); "
            "make the pool with PagedCache.allocate, set kernel.yama.ptrace_scope to 0, "
            "or grant CAP_SYS_PTRACE"
        )
    return addresses, source.pid


def _map(
    device: torch.device, source: pb.LocalEndpoint, segment: pb.Segment, mappings: ExitStack
) -> tuple[int, int]:
    """Map a segment. Return its address, as our reads must name it, and its size."""
    pins = device.type == "cuda" and source.pinnable and segment.HasField("file")
    if segment.HasField("cuda_ipc") != (device.type == "cuda") and not pins:
        raise TransportUnavailableError("one cache is in host memory and the other on a GPU")
    if segment.HasField("private"):
        return segment.private.address, segment.private.size
    try:
        if segment.HasField("cuda_ipc"):
            with driver_of(device.index) as driver:
                address = driver.attach(segment.cuda_ipc)
                mappings.callback(_detach, driver, address)
                return driver.allocation(address)
        memory = mappings.enter_context(
            memfd.map_remote(source.pid, segment.file.fd, segment.file.name)
        )
    except DriverError as error:
        raise TransportUnavailableError(
            f"its GPU memory cannot be mapped ({error}); both processes need one IPC "
            "namespace, and GPUs that see each other"
        ) from error
    except (OSError, ValueError) as error:
        raise TransportUnavailableError(f"its pool cannot be mapped: {error}") from error
    address = np.frombuffer(memory, np.uint8).ctypes.data
    if pins:
        mappings.enter_context(pinned(device.index, address, len(memory), writable=False))
    return address, len(memory)


def _read(joiner: Joiner, pid: int, moves: Sequence[Move], claim: Claim, sink: Sink) -> Work[None]:
    return sink.read(moves, joiner, claim.tables, pid)


def _read_byte(pid: int, address: int) -> str:
    """Try to read another process's memory. Return why that fails, if it does."""
    byte, vector = ctypes.c_byte(), ctypes.c_long * 2
    ours, theirs, one = vector(ctypes.addressof(byte), 1), vector(address, 1), ctypes.c_long(1)
    read = ctypes.CDLL(None, use_errno=True).process_vm_readv
    failed = read(pid, ours, one, theirs, one, ctypes.c_long(0)) < 0
    return os.strerror(ctypes.get_errno()) if failed else ""


def _export(cache: PagedCache, endpoint: pb.LocalEndpoint) -> None:
    numbers: dict[int, int] = {}
    endpoint.pinnable = cache.pinnable
    endpoint.gpu = uuid_of(cache.device.index) if cache.device.type == "cuda" else ""
    for tensor in cache.tensors:
        start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        if cache.device.type == "cuda":
            with driver_of(cache.device.index) as driver:
                start, _ = driver.allocation(tensor.data_ptr())
                segment = pb.Segment(cuda_ipc=driver.export(start))
        elif cache.file is not None:
            segment = pb.Segment(file=pb.SharedFile(fd=cache.file.fd, name=cache.file.name))
        else:
            segment = pb.Segment(private=pb.Region(address=start, size=size))
        if start not in numbers:
            numbers[start] = len(numbers)
            endpoint.segments.append(segment)
        endpoint.tensors.add(segment=numbers[start], offset=tensor.data_ptr() - start)


def _detach(driver: Driver, address: int) -> None:
    with suppress(DriverError), driver:  # A context that has failed has no mappings left.
        driver.detach(address)


def _addresses(
    remote: SourceInfo, segments: Sequence[tuple[int, int]], places: Sequence[pb.Placement]
) -> Ints:
    """Return each tensor's address, after checking that all its layout can reach is mapped."""
    fits = len(places) == len(remote.layout.tensors) and all(
        place.segment < len(segments)
        and place.offset + remote.extent(number) <= segments[place.segment][1]
        for number, place in enumerate(places)
    )
    if not fits:
        raise TransportUnavailableError("its pool is smaller than its layout says")
    return np.array([segments[place.segment][0] + place.offset for place in places], np.int64)
