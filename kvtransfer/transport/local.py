"""Between processes on one host: the reader maps the source's pool and copies each byte once."""

from collections.abc import Sequence
from contextlib import ExitStack
from os import getpid

import numpy as np

from kvtransfer.cache import PagedCache, memfd
from kvtransfer.errors import TransportUnavailableError
from kvtransfer.layout import Ints
from kvtransfer.plan import Move
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import transport_pb2 as pb
from kvtransfer.transport import cuda_ipc
from kvtransfer.transport.base import Authorize, Claim, Link, Remote, Transport
from kvtransfer.transport.sink import Sink

_served: dict[str, PagedCache] = {}
"""This process's own sources, by beacon. They need no mapping, and CUDA would refuse one."""


class LocalTransport(Transport):
    name = "local"
    _beacon: memfd.SharedFile | None = None

    def serve(self, listen: Address, authorize: Authorize) -> bytes:
        endpoint = pb.LocalEndpoint(pid=getpid())
        if memfd.SUPPORTED:
            self._beacon = memfd.SharedFile(0)
            _served[self._beacon.name] = self.cache
            endpoint.beacon.CopyFrom(pb.SharedFile(fd=self._beacon.fd, name=self._beacon.name))
        try:
            self._export(endpoint)
        except TransportUnavailableError as error:
            endpoint.unavailable = str(error)
        return endpoint.SerializeToString()

    def _export(self, endpoint: pb.LocalEndpoint) -> None:
        cache, starts = self.cache, list[int]()
        for tensor in cache.tensors:
            if cache.file is not None:
                start = tensor.untyped_storage().data_ptr()
            elif cache.device.type == "cuda":
                start, _ = cuda_ipc.allocation(cache.device.index, tensor.data_ptr())
            else:
                raise TransportUnavailableError("its host memory is not from PagedCache.allocate")
            if start not in starts:
                starts.append(start)
            endpoint.tensors.add(segment=starts.index(start), offset=tensor.data_ptr() - start)
        for start in starts:
            if cache.file is not None:
                endpoint.segments.add(file=pb.SharedFile(fd=cache.file.fd, name=cache.file.name))
            else:
                endpoint.segments.add(cuda_ipc=cuda_ipc.export(cache.device.index, start))

    def connect(self, remote: Remote, endpoint: bytes) -> Link:
        source = pb.LocalEndpoint.FromString(endpoint)
        if not memfd.is_held(source.pid, source.beacon.fd, source.beacon.name):
            raise TransportUnavailableError(
                "it is on another host, in another PID namespace, or run by another user"
            )
        with ExitStack() as mappings:
            own = _served.get(source.beacon.name)
            if own is not None and own.device == self.cache.device:
                mappings.callback([own].clear)  # Keeps its memory until the link closes.
                segments = [
                    (int(a), own.layout.extent(i, own.blocks)) for i, a in enumerate(own.addresses)
                ]
                places = [pb.Placement(segment=i) for i in range(len(segments))]
            elif source.unavailable:
                raise TransportUnavailableError(source.unavailable)
            else:
                segments = [self._map(source.pid, segment, mappings) for segment in source.segments]
                places = list(source.tensors)
            return _LocalLink(source, _addresses(remote, segments, places), mappings.pop_all())

    def _map(self, pid: int, segment: pb.Segment, mappings: ExitStack) -> tuple[int, int]:
        """The segment's address here, and its size."""
        device = self.cache.device
        if segment.HasField("cuda_ipc") != (device.type == "cuda"):
            raise TransportUnavailableError("one cache is in host memory and the other on a GPU")
        if device.type == "cuda":
            address = cuda_ipc.attach(device.index, segment.cuda_ipc)
            mappings.callback(cuda_ipc.detach, device.index, address)
            return cuda_ipc.allocation(device.index, address)
        try:
            memory = memfd.map_remote(pid, segment.file.fd, segment.file.name)
        except (OSError, ValueError) as error:
            raise TransportUnavailableError(f"its pool cannot be mapped: {error}") from error
        mappings.enter_context(memory)
        return np.frombuffer(memory, np.uint8).ctypes.data, len(memory)

    def close(self) -> None:
        if self._beacon is not None:
            del _served[self._beacon.name]
            self._beacon.close()


def _addresses(
    remote: Remote, segments: Sequence[tuple[int, int]], places: Sequence[pb.Placement]
) -> Ints:
    """Where each tensor starts, once all that its layout can reach is known to be mapped."""
    fits = len(places) == len(remote.layout.tensors) and all(
        place.segment < len(segments)
        and place.offset + remote.layout.extent(number, remote.blocks) <= segments[place.segment][1]
        for number, place in enumerate(places)
    )
    if not fits:
        raise TransportUnavailableError("its pool is smaller than its layout says")
    return np.array([segments[place.segment][0] + place.offset for place in places])


class _LocalLink(Link):
    def __init__(self, source: pb.LocalEndpoint, addresses: Ints, mappings: ExitStack) -> None:
        self._source, self._addresses, self._mappings = source, addresses, mappings

    def read(self, moves: Sequence[Move], claim: Claim, sink: Sink) -> None:
        sink.read(moves, self._addresses, claim.tables)

    def alive(self) -> bool:
        source = self._source
        return memfd.is_held(source.pid, source.beacon.fd, source.beacon.name)

    def close(self) -> None:
        self._mappings.close()
