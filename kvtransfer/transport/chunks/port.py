"""A source's data port: its socket, and the native threads that serve it."""

import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import zmq

from kvtransfer.cache import PagedCache
from kvtransfer.errors import ConfigError
from kvtransfer.kernels import Kernel
from kvtransfer.layout import Ints
from kvtransfer.native import machine, pipes, server, slots
from kvtransfer.plan.selection import Selection, likeness
from kvtransfer.rpc.trust import Address
from kvtransfer.transport.chunks.server import Authorize, ChunkServer
from kvtransfer.transport.chunks.wire import MAX_REQUEST_BYTES, Authenticator, open_socket
from kvtransfer.transport.table import OwnTable

_TO_PYTHON = "inproc://chunks"


def _planes(cache: PagedCache) -> Ints:
    """Describe each plane as a `server.Plane`."""
    rows, kinds = [], dict[object, int]()
    for index, plane in enumerate(cache.layout.planes):
        whole = Selection.of(cache.layout, [index], plane.heads)
        kind, group = kinds.setdefault(likeness(plane), len(kinds)), whole.group
        place = whole.starts(cache.addresses)[0], kind, plane.layer, plane.heads.start
        strides = (plane.strides.block, 0, 0, 1) if plane.opaque else plane.strides
        paging = group.block_size, group.interleave, group.ranks, group.rank, group.state
        rows.append((*place, *whole.row, *strides, plane.group, *paging, group.compression))
    return np.array(rows, np.int64)


class DataPort:
    """Listens for readers. Native threads answer them, and pass requests for chunks to `chunks`."""

    def __init__(
        self,
        cache: PagedCache,
        kernel: Kernel,
        table: OwnTable,
        authorize: Authorize,
        listen: Address,
        peer_timeout: float,
        encrypt: bool,
    ) -> None:
        self.table = table
        # What native threads and ZMQ's may touch, until the context has ended.
        self._planes = _planes(cache)
        self._buffers = kernel.staging(server.BUFFERS * server.BUFFER_BYTES)
        if (taken := self._buffers.numpy().reshape(server.BUFFERS, -1)[:, :8]).any():
            taken[:] = 0  # Fresh host memory is zero, and takes no room until it is written.
        size = machine.size_of(server.Port)
        self._memory = bytearray(size + server.WATCHERS * server.WATCHER_BYTES)
        self._mutexes = pipes.mutexes(2)
        self._slots = pipes.mutexes(1, slots.TABLE_BYTES - pipes.MUTEX_BYTES)
        address = pipes.address_of(self._memory)
        port = self._port = server.Port(address)
        self._threads: list[threading.Thread] = []
        with ExitStack() as opened:
            context: zmq.Context[Any] = zmq.Context(io_threads=kernel.threads)
            opened.callback(context.term)
            socket = opened.enter_context(
                open_socket(context, zmq.ROUTER, listen.host, MAX_REQUEST_BYTES)
            )
            self.endpoint = Authenticator(socket, encrypt).keys
            self.endpoint.port, self.endpoint.native = _bind(socket, listen, peer_timeout), True
            python = opened.enter_context(open_socket(context, zmq.PAIR, "", -1))
            python.bind(_TO_PYTHON)
            (theirs := open_socket(context, zmq.PAIR, "", -1)).connect(_TO_PYTHON)
            with ExitStack() as unless_started:  # Its thread closes the socket.
                unless_started.callback(theirs.close)
                self.chunks = ChunkServer(cache, kernel, theirs, authorize)
                unless_started.pop_all()
            self._wake = pipes.Pipe()
            opened.callback(self._stop)
            port.socket, port.socket_fd = socket.underlying, socket.fileno()
            port.python, port.python_fd = python.underlying, python.fileno()
            port.wake, port.mutexes = self._wake.reader, pipes.address_of(self._mutexes)
            port.table, port.bell, port.blocks = table.address, table.bell, cache.blocks
            port.planes, port.plane_count = self._planes.ctypes.data, len(self._planes)
            port.buffers, port.bzero = self._buffers.data_ptr(), machine.BZERO
            port.watchers, port.slots = address + size, pipes.address_of(self._slots)
            for _ in range(kernel.threads):
                serve = partial(server.serve, address, kernel.new_stream())
                thread = threading.Thread(target=serve, name="kvtransfer-serve", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._opened = opened.pop_all()

    def stage_into(self, staging: int) -> int:
        """Let readers have tiles packed into that memory. Return the address of the slot table."""
        self._port.staging = staging
        return self._port.slots

    def wake(self) -> None:
        """Have the readers told whose lease has advanced or ended."""
        self._wake.put()

    def _stop(self) -> None:
        self._port.closing = 1
        self._wake.put()
        for thread in self._threads:
            thread.join()
        self._wake.close()

    def close(self) -> None:
        self._opened.close()
        self.chunks.join()


def _bind(socket: "zmq.Socket[bytes]", listen: Address, peer_timeout: float) -> int:
    # Replies beyond the mark are dropped. Only a reader that does not read them reaches it.
    socket.rcvhwm, socket.sndhwm = 64, 1 << 15
    # Heartbeats drop a frozen reader, and so free the buffers that wait for it.
    socket.heartbeat_ivl = max(int(peer_timeout * 250), 1)
    socket.heartbeat_timeout = max(int(peer_timeout * 750), 1)
    socket.handshake_ivl = max(int(peer_timeout * 1000), 1)
    try:
        numeric = listen.resolved()
        socket.ipv6 = ":" in numeric.host
        socket.bind(f"tcp://{numeric}")
    except (OSError, zmq.ZMQError) as error:
        raise ConfigError(
            f"cannot listen on {listen} for data: {error.strerror}; choose another data port"
        ) from error
    return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
