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
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib import import_module
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import torch

from kvtransfer import PagedCache
from kvtransfer.errors import ConfigError, TransferError, TransportUnavailableError
from kvtransfer.layout import Ints, KVLayout
from kvtransfer.transport.ucx.nixl import bindings
from kvtransfer_services.bench.harness import timed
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


def load_peers(names: list[str], tcp: bool) -> None:
    """Import the peers, with their options in the environment, which the source process inherits.

    NIXL also gets the UCX settings of our own transport, which are the best that we know.
    """
    os.environ |= {"UCX_NET_DEVICES": "lo", "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
    os.environ |= {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}
    os.environ |= {"NIXL_LOG_LEVEL": "ERROR", "MC_LOG_LEVEL": "ERROR"}
    if tcp:
        os.environ["UCX_TLS"] = "^sm,cuda_ipc"
    try:
        if "NIXL" in names:
            bindings()
        if "Mooncake" in names:
            import_module("mooncake.engine")
    except TransportUnavailableError as error:
        raise ConfigError(f"--peers cannot run: {error}") from None
    except ImportError as error:
        raise ConfigError(
            f"--peers cannot run: Mooncake does not load ({error}); install kvtransfer's `bench` "
            "extra, and the system's libibverbs"
        ) from None


class Fragments:
    """The pieces that a peer reads: whole blocks or single rows, since it knows no strides."""

    def __init__(self, shape: Shape, theirs: list[int], ours: Ints) -> None:
        source, destination = shape.source.planes[0], shape.destination.planes[0]
        self._whole = source.heads == destination.heads and shape.sharding.dcp == 1
        self._shape, rows = shape, shape.block_size if self._whole else 1
        self.size = rows * destination.strides.slot  # With V too, where it lies beside K.

        def addresses(layout: KVLayout, bases: Ints) -> Ints:
            plane = layout.planes[0]
            skip = (destination.heads.start - plane.heads.start) * plane.strides.head
            firsts = np.arange(0, shape.pool_blocks(layout) * shape.block_size, rows)
            return np.add.outer(bases + skip, firsts * plane.strides.slot)

        self.pools = addresses(shape.source, np.array(theirs)), addresses(shape.destination, ours)

    def indices(self, tables: BlockTables) -> list[Ints]:
        """Return a request's indices into each pool's flattened addresses."""
        sides = zip(self.pools, tables if self._whole else self._shape.rows(tables), strict=True)
        return [
            np.add.outer(np.arange(0, pool.size, pool.shape[1]), wanted).ravel()
            for pool, wanted in sides
        ]


class Nixl:
    """NIXL, with descriptors prepared for the whole pool. It joins neighbours by itself."""

    def __init__(self, cache: PagedCache, reader: bool) -> None:
        nixl, self._gpu = bindings(), cache.device.index or 0
        self._kind = nixl.VRAM_SEG if cache.device.type == "cuda" else nixl.DRAM_SEG
        # The source's thread sleeps until an event comes, and the reader polls for itself.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = not reader, 100_000
        self._agent = nixl.nixlAgent(secrets.token_hex(8), config)
        self._agent.createBackend("UCX", {})
        regions = [(tensor.data_ptr(), tensor.nbytes, self._gpu, "") for tensor in cache.tensors]
        self._agent.registerMem(nixl.nixlRegDList(self._kind, regions), [])
        self.endpoint = self._agent.getLocalMD().hex()

    def connect(self, endpoint: str, fragments: Fragments) -> Callable[[BlockTables], None]:
        def prepare(owner: str, addresses: Ints) -> Any:
            table = np.empty((addresses.size, 3), np.uint64)
            table[:, 0], table[:, 1:] = addresses.ravel(), (fragments.size, self._gpu)
            return agent.prepXferDlist(owner, nixl.nixlXferDList(self._kind, table))

        def read(tables: BlockTables) -> None:
            theirs, ours = (each.astype(np.int32) for each in fragments.indices(tables))
            handle = agent.makeXferReq(nixl.NIXL_READ, local, ours, remote, theirs)
            status = agent.postXferReq(handle)
            while status == nixl.NIXL_IN_PROG:
                status = agent.getXferStatus(handle)
            agent.releaseXferReq(handle)

        nixl, agent = bindings(), self._agent
        owners = agent.loadRemoteMD(bytes.fromhex(endpoint)).decode(), nixl.NIXL_INIT_AGENT
        remote, local = map(prepare, owners, fragments.pools)
        return read


class Mooncake:
    """Mooncake's Transfer Engine, over pooled TCP connections. We join neighbours for it."""

    def __init__(self, cache: PagedCache, reader: bool) -> None:
        self._engine = engine = import_module("mooncake.engine").TransferEngine()
        regions = cache.addresses.tolist(), [tensor.nbytes for tensor in cache.tensors]
        failed = engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        if failed or engine.batch_register_memory(*regions):
            raise TransferError("Mooncake could not start")
        self.endpoint = f"127.0.0.1:{engine.get_rpc_port()}"

    def connect(self, endpoint: str, fragments: Fragments) -> Callable[[BlockTables], None]:
        def read(tables: BlockTables) -> None:
            theirs, ours = map(np.take, fragments.pools, fragments.indices(tables))
            apart = (np.diff(theirs) != fragments.size) | (np.diff(ours) != fragments.size)
            per_plane = len(theirs) // len(fragments.pools[0])
            apart[per_plane - 1 :: per_plane] = True  # Each plane is registered by itself.
            firsts = np.flatnonzero(np.concatenate([[True], apart]))
            sizes = np.diff(firsts, append=len(ours)) * fragments.size
            entries = ours[firsts], theirs[firsts], sizes
            for first in range(0, len(firsts), _MOONCAKE_BATCH):
                batch = (column[first : first + _MOONCAKE_BATCH].tolist() for column in entries)
                if status := self._engine.batch_transfer_sync_read(endpoint, *batch):
                    raise TransferError(f"a Mooncake read ended with {status}")

        return read


PEERS: dict[str, type[Nixl | Mooncake]] = {"NIXL": Nixl, "Mooncake": Mooncake}
"""Each registers a pool. `connect` takes the source's `endpoint`, and returns the read to time."""
