"""One-sided reads through UCX or libfabric, by way of NIXL: the only maintained binding for them.

This goes to NIXL's C++ bindings. Its Python wrapper spins a core while idle, releases handles
whose transfers are still running, and serialises descriptors with pickle. Its pool of posting
threads stays off too: when one thread's reads fail, it releases those of the others, in flight.
"""

import ctypes
import importlib
import os
import secrets
import sys
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvtransfer.errors import PeerUnavailableError, TransportUnavailableError
from kvtransfer.layout import Ints

_UCX_SETTINGS = {
    # Without it, a GPU that lacks NVLink is silently read through TCP.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # Lets shared memory serve endpoints that must report a failed peer.
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    # Without a bound, UCX's cache of registrations leaks.
    "UCX_RCACHE_MAX_UNRELEASED": "1024",
    "UCX_LOG_FILE": "stderr",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}
"""Our defaults for UCX. A variable that the user has set wins."""

HOST = -1
"""Stands for host memory, in place of a GPU's index."""

BACKENDS = {"UCX": 500_000, "LIBFABRIC": 100}
"""NIXL's back ends for one-sided reads, and the microseconds for which each one's idle progress
thread sleeps. An event wakes UCX's thread, but nothing wakes libfabric's."""
_starting = threading.Lock()


def bindings() -> Any:
    for name, value in _UCX_SETTINGS.items():
        os.environ.setdefault(name, value)
    # Its CUDA 12 and CUDA 13 builds must never both be loaded.
    names = ["nixl_cu12", "nixl_cu13"][:: 1 if str(torch.version.cuda).startswith("12") else -1]
    with suppress(OSError):  # Loaded after NIXL's own copy, the system's crashes at exit.
        ctypes.CDLL("libibverbs.so.1")
    for name in [name for name in names if name in sys.modules] or names:
        with suppress(ImportError):
            return importlib.import_module(f"{name}._bindings")
    raise TransportUnavailableError("NIXL is not installed; install kvtransfer's `ucx` extra")


@contextmanager
def _environment(devices: str) -> Iterator[None]:
    """Set UCX's devices in the environment, where it reads them when a back end is made."""
    with _starting:
        before, os.environ["UCX_NET_DEVICES"] = os.environ.get("UCX_NET_DEVICES"), devices
        try:
            yield
        finally:
            del os.environ["UCX_NET_DEVICES"]
            if before is not None:
                os.environ["UCX_NET_DEVICES"] = before


@dataclass(frozen=True, eq=False)
class Regions:
    """Registered memory, here or at a peer."""

    device: int
    starts: Ints
    sizes: Ints


class Agent:
    """A NIXL agent with registered memory. Safe to share among threads."""

    def __init__(self, backend: str, devices: str, memory: Regions) -> None:
        self._nixl = nixl = bindings()
        self._lock, self._peers = threading.Lock(), Counter[str]()
        self._handles: set[int] = set()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, BACKENDS[backend]
        spans = zip(memory.starts.tolist(), memory.sizes.tolist(), strict=True)
        regions = [(start, size, max(memory.device, 0), "") for start, size in spans]
        try:
            with _environment(devices):
                self._agent = nixl.nixlAgent(f"kvtransfer-{secrets.token_hex(16)}", config)
                self._agent.createBackend(backend, {})
            self._agent.registerMem(nixl.nixlRegDList(self._kind(memory), regions), [])
            self.metadata: bytes = self._agent.getLocalMD()
        except Exception as error:  # NIXL's errors share no base class.
            failure = f"UCX could not start on devices {devices!r} ({error}); check --ucx-devices"
            if backend != "UCX":
                failure = (
                    f"NIXL's back end {backend} could not start ({error}); check that libfabric "
                    "is installed and that fi_info lists a device"
                )
            raise TransportUnavailableError(
                f"{failure}, and that the locked-memory limit (ulimit -l) exceeds the pool"
            ) from error

    def _kind(self, spans: Regions) -> Any:
        return self._nixl.DRAM_SEG if spans.device == HOST else self._nixl.VRAM_SEG

    def _descriptors(self, spans: Regions) -> Any:
        table = np.empty((len(spans.starts), 3), np.uint64)
        table[:, 0], table[:, 1], table[:, 2] = spans.starts, spans.sizes, max(spans.device, 0)
        return self._nixl.nixlXferDList(self._kind(spans), table)

    def _call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            if self._agent is None:
                raise PeerUnavailableError("the UCX agent was closed")
            try:
                return getattr(self._agent, method)(*arguments)
            except Exception as error:
                cause = str(error)  # Its traceback would keep a closed agent alive.
        raise PeerUnavailableError(f"UCX failed in {method}: {cause}")

    def add_peer(self, metadata: bytes) -> str:
        name: str = self._call("loadRemoteMD", metadata).decode()
        self._peers[name] += 1
        return name

    def remove_peer(self, name: str) -> None:
        self._peers[name] -= 1
        if not self._peers[name]:
            del self._peers[name]
            with suppress(PeerUnavailableError):
                self._call("invalidateRemoteMD", name)

    async def read(
        self, peer: str, theirs: Regions, ours: Regions, waiting: Callable[[float], Awaitable[None]]
    ) -> None:
        """Read a peer's regions. Unless `waiting` raises, this ends only once nothing can land.

        Releasing a handle does not cancel its transfer, and neither does dropping the peer. So the
        only ways out are completion, a failed endpoint, and the agent's destruction.
        """
        local, remote = self._descriptors(ours), self._descriptors(theirs)
        handle = self._call("createXferReq", self._nixl.NIXL_READ, local, remote, peer)
        self._handles.add(handle)
        began, running = time.monotonic(), self._poll("postXferReq", handle)
        while running:
            # NIXL has no event to wait for. Its own thread carries the transfer meanwhile.
            await waiting(min(max((time.monotonic() - began) / 50, 1e-5), 0.05))
            running = self._poll("getXferStatus", handle)

    def _poll(self, method: str, handle: int) -> bool:
        """Whether the transfer still runs. Once it does not, its handle is released."""
        status = None
        try:
            status = self._call(method, handle)
        finally:
            if status != self._nixl.NIXL_IN_PROG:
                self._handles.discard(handle)
                with suppress(PeerUnavailableError):
                    self._call("releaseXferReq", handle)
        if status not in (self._nixl.NIXL_IN_PROG, self._nixl.NIXL_SUCCESS):
            raise PeerUnavailableError(f"a UCX read ended with {status}")
        return bool(status == self._nixl.NIXL_IN_PROG)

    def close(self) -> None:
        with self._lock:
            for handle in list(self._handles):
                with suppress(Exception):
                    self._agent.releaseXferReq(handle)
            self._agent = None  # The last reference, so this destroys every endpoint.
