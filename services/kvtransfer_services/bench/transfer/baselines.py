"""The baselines of a transfer: the hardware's limit, and the peer libraries NIXL and Mooncake.

The limit is one contiguous copy, or one raw TCP stream. The peers run between the benchmark's own
pools, at their best settings, and are timed from the block tables to the last byte. That leaves out
registering, connecting and listing addresses. They have no lease, so they make no control call.
"""

import ctypes
import os
import secrets
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib import import_module
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import torch

from kvtransfer import PagedCache
from kvtransfer.errors import TransferError, TransportUnavailableError
from kvtransfer.layout import Ints, KVLayout
from kvtransfer.transport.ucx.nixl import bindings
from kvtransfer_services.bench.harness import (
    timed,
)
from kvtransfer_services.bench.transfer.shapes import BlockTables, Shape

_MIN_SPAN = 512 << 20
"""Copies take turns over at least this much memory, so that none is served from a cache."""
_MOONCAKE_BATCH = 1024
"""Over TCP, larger batches fail."""


def _buffers(size: int, device: torch.device | str = "cpu") -> torch.Tensor:
    count = max(1, _MIN_SPAN // size)
    return torch.empty(count, size // 8, dtype=torch.int64, device=device).random_()


def contiguous_copy(size: int, device: torch.device, threads: int) -> Callable[[], float]:
    """Return a function that times one copy of `size` bytes."""
    sources, helpers = _buffers(size, device), ThreadPoolExecutor(threads)
    pairs = cycle(zip(sources, sources.clone(), strict=True))
    cuts = list(pairwise(size * part // threads for part in range(threads + 1)))

    def copy(src: torch.Tensor, dst: torch.Tensor) -> None:
        if src.is_cuda:
            dst.copy_(src)
            torch.cuda.synchronize(device)
        else:
            parts = [(dst.data_ptr() + a, src.data_ptr() + a, b - a) for a, b in cuts]
            others = [helpers.submit(ctypes.memmove, *part) for part in parts[1:]]
            ctypes.memmove(*parts[0])
            for other in others:
                other.result()

    return lambda: timed(copy, *next(pairs))


def serve_stream(size: int) -> int:
    """Listen, and send `size` bytes for each byte received. Return the port."""
    listener, buffers = socket.create_server(("127.0.0.1", 0)), cycle(_buffers(size).numpy())

    def serve() -> None:
        with listener, listener.accept()[0] as connection, suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while connection.recv(1):
                connection.sendall(next(buffers))

    threading.Thread(target=serve, daemon=True).start()
    return int(listener.getsockname()[1])


def tcp_stream(stack: ExitStack, size: int, port: int) -> Callable[[], float]:
    """Return a function that times one read of `size` bytes from `serve_stream`."""
    buffers = cycle(_buffers(size).numpy())
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))

    def read(buffer: Any) -> None:
        connection.send(b".")
        if connection.recv_into(buffer, buffer.nbytes, socket.MSG_WAITALL) != buffer.nbytes:
            raise ConnectionError("the raw TCP stream ended early")

    return lambda: timed(read, next(buffers))


def tune(tcp: bool) -> None:
    """Set the peers' options in the environment, which the source process inherits.

    NIXL also gets the UCX settings of our own transport, which are the best that we know.
    """
    os.environ |= {"UCX_NET_DEVICES": "lo", "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
    os.environ |= {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}
    os.environ |= {"NIXL_LOG_LEVEL": "ERROR", "MC_LOG_LEVEL": "ERROR"}
    if tcp:
        os.environ["UCX_TLS"] = "^sm,cuda_ipc"


class _Fragments:
    """The pieces that a peer reads: whole blocks or single rows, since it knows no strides."""

    def __init__(self, shape: Shape, theirs: Ints, ours: Ints) -> None:
        source, destination = shape.source.planes[0], shape.destination.planes[0]
        self._whole = source.heads == destination.heads and shape.sharding.dcp == 1
        self._shape, rows = shape, shape.block_size if self._whole else 1
        self.size = rows * destination.strides.slot  # With V too, where it lies beside K.

        def addresses(layout: KVLayout, bases: Ints) -> Ints:
            plane = layout.planes[0]
            skip = (destination.heads.start - plane.heads.start) * plane.strides.head
            firsts = np.arange(0, shape.pool_blocks(layout) * shape.block_size, rows)
            return np.add.outer(bases + skip, firsts * plane.strides.slot)

        self.pools = addresses(shape.source, theirs), addresses(shape.destination, ours)

    def indices(self, tables: BlockTables) -> list[Ints]:
        """Return a request's indices into each pool's flattened addresses."""
        sides = zip(self.pools, tables if self._whole else self._shape.rows(tables), strict=True)
        return [
            np.add.outer(np.arange(0, pool.size, pool.shape[1]), wanted).ravel()
            for pool, wanted in sides
        ]


class PeerLibrary(ABC):
    """A library that we compare with. The source calls `serve`, and the destination the rest."""

    def __init__(self, cache: PagedCache) -> None:
        self._cache = cache
        self._regions = [(tensor.data_ptr(), tensor.nbytes) for tensor in cache.tensors]

    @staticmethod
    @abstractmethod
    def load() -> Any:
        """Import its bindings."""

    def serve(self) -> tuple[str, list[int]]:
        return self._start(reader=False), self._cache.addresses.tolist()

    def connect(self, shape: Shape, source: str, addresses: list[int]) -> None:
        self._start(reader=True)
        self._source = source
        self._fragments = _Fragments(shape, np.array(addresses), self._cache.addresses)

    @abstractmethod
    def _start(self, reader: bool) -> str:
        """Register the pool, and return what a reader needs to reach it."""

    @abstractmethod
    def read(self, tables: BlockTables) -> None: ...


class NixlLibrary(PeerLibrary):
    """NIXL, with descriptors prepared for the whole pool. It joins neighbours by itself."""

    load = staticmethod(bindings)

    def _start(self, reader: bool) -> str:
        self._nixl = nixl = bindings()
        self._gpu = self._cache.device.index or 0
        self._kind = nixl.VRAM_SEG if self._cache.device.type == "cuda" else nixl.DRAM_SEG
        # The source's thread sleeps until an event comes, and the reader polls for itself.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = not reader, 100_000
        self._agent = nixl.nixlAgent(secrets.token_hex(8), config)
        self._agent.createBackend("UCX", {})
        regions = [(*region, self._gpu, "") for region in self._regions]
        self._agent.registerMem(nixl.nixlRegDList(self._kind, regions), [])
        return str(self._agent.getLocalMD().hex())

    def connect(self, shape: Shape, source: str, addresses: list[int]) -> None:
        super().connect(shape, source, addresses)
        owners = (
            self._agent.loadRemoteMD(bytes.fromhex(source)).decode(),
            self._nixl.NIXL_INIT_AGENT,
        )
        self._prepared = [*map(self._prepare, owners, self._fragments.pools)]

    def _prepare(self, owner: str, addresses: Ints) -> Any:
        table = np.empty((addresses.size, 3), np.uint64)
        table[:, 0], table[:, 1:] = addresses.ravel(), (self._fragments.size, self._gpu)
        return self._agent.prepXferDlist(owner, self._nixl.nixlXferDList(self._kind, table))

    def read(self, tables: BlockTables) -> None:
        nixl, agent, (remote, local) = self._nixl, self._agent, self._prepared
        theirs, ours = (each.astype(np.int32) for each in self._fragments.indices(tables))
        handle = agent.makeXferReq(nixl.NIXL_READ, local, ours, remote, theirs)
        status = agent.postXferReq(handle)
        while status == nixl.NIXL_IN_PROG:
            status = agent.getXferStatus(handle)
        agent.releaseXferReq(handle)


class MooncakeLibrary(PeerLibrary):
    """Mooncake's Transfer Engine, over pooled TCP connections. We join neighbours for it."""

    @staticmethod
    def load() -> Any:
        try:
            return import_module("mooncake.engine")
        except ImportError as error:
            raise TransportUnavailableError(
                f"Mooncake does not load ({error}); install kvtransfer's `bench` extra, "
                "and the system's libibverbs"
            ) from None

    def _start(self, reader: bool) -> str:
        self._engine = engine = self.load().TransferEngine()
        if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") or (
            engine.batch_register_memory(*map(list, zip(*self._regions, strict=True)))
        ):
            raise TransferError("Mooncake could not start")
        return f"127.0.0.1:{engine.get_rpc_port()}"

    def read(self, tables: BlockTables) -> None:
        pools, size = self._fragments.pools, self._fragments.size
        theirs, ours = map(np.take, pools, self._fragments.indices(tables))
        apart = (np.diff(theirs) != size) | (np.diff(ours) != size)
        per_plane = len(theirs) // len(pools[0])
        apart[per_plane - 1 :: per_plane] = True  # Each plane is registered by itself.
        firsts = np.flatnonzero(np.concatenate([[True], apart]))
        entries = ours[firsts], theirs[firsts], np.diff(firsts, append=len(ours)) * size
        for first in range(0, len(firsts), _MOONCAKE_BATCH):
            batch = (column[first : first + _MOONCAKE_BATCH].tolist() for column in entries)
            if status := self._engine.batch_transfer_sync_read(self._source, *batch):
                raise TransferError(f"a Mooncake read ended with {status}")


PEERS: dict[str, type[PeerLibrary]] = {"NIXL": NixlLibrary, "Mooncake": MooncakeLibrary}
