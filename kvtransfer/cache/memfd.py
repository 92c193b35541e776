"""Host memory that another process can map: an anonymous file, opened through /proc.

It vanishes with the last process that holds it, and does not count against /dev/shm.
"""

import errno
import fcntl
import mmap
import os
import secrets
import weakref
from contextlib import suppress
from typing import IO

from kvtransfer.native.pipes import link_of

_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_PREFIX = "kvtransfer-"

SUPPORTED = hasattr(os, "memfd_create")


class SharedFile:
    """A memfd of a fixed size, with a name that nobody can guess."""

    def __init__(self, size: int) -> None:
        self.name = _PREFIX + secrets.token_hex(16)
        self.fd = os.memfd_create(self.name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self.close = weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, size)
        # A reader of a file that shrank would die of SIGBUS.
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)

    def map(self) -> mmap.mmap:
        memory = mmap.mmap(self.fd, 0)
        return populate(memory, len(memory), write=True)


def is_held(pid: int | str, fd: int, name: str) -> bool:
    """Whether that process, as seen from here, has that file open. The name is unguessable."""
    target = link_of(f"/proc/{pid}/fd/{fd}")
    return name.startswith(_PREFIX) and target == f"/memfd:{name} (deleted)"


def open_remote(pid: int, fd: int, name: str, mode: str) -> IO[bytes]:
    """Open another process's SharedFile."""
    # O_PATH opens nothing, so a peer that names a device or a pipe causes no side effect.
    handle = os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH | os.O_CLOEXEC)
    try:
        if not is_held("self", handle, name):
            raise OSError(errno.ESTALE, f"process {pid} no longer holds its pool")
        return open(f"/proc/self/fd/{handle}", mode)
    finally:
        os.close(handle)


def map_remote(pid: int, fd: int, name: str) -> mmap.mmap:
    """Map another process's SharedFile, read-only."""
    with open_remote(pid, fd, name, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    return populate(memory, len(memory), write=False)


def populate(memory: mmap.mmap, size: int, write: bool) -> mmap.mmap:
    """Take the page faults of the first bytes now. Before Linux 5.14 they come one by one."""
    # Python's own madvise holds the GIL throughout, so go in steps that starve no other thread.
    step, advice = 32 << 20, _MADV_POPULATE_WRITE if write else _MADV_POPULATE_READ
    with suppress(OSError):
        for start in range(0, size, step):
            memory.madvise(advice, start, min(step, size - start))
    return memory
