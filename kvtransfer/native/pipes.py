"""Pipes of 64-bit words, through which Python and native threads wake one another."""

import ctypes
import fcntl
import mmap
import os
import sys
from array import array
from collections.abc import Sequence
from contextlib import suppress

from kvtransfer.native.machine import blocking, brief, libc, poll, read, readlink, write

MUTEX_BYTES = 128
POLLIN = 1 << 32
"""A struct pollfd is one word: the descriptor, this bit, and above it what has happened."""


@brief
def _write(fd: int, data: int, size: int) -> int:
    return int(write(fd, data, size))


@brief
def _read(fd: int, data: int, size: int) -> int:
    return int(read(fd, data, size))


@brief
def _readlink(path: int, data: int, size: int) -> int:
    return int(readlink(path, data, size))


@blocking
def _poll(fds: int, count: int, milliseconds: int) -> None:
    poll(fds, count, milliseconds)


def address_of(data: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def link_of(path: str) -> str:
    """Do as `os.readlink`, but keep Python's lock. Return "" on an error."""
    data = bytearray(path.encode() + bytes(256))
    at = address_of(data)
    return data[: max(_readlink(at, at, 256), 0)].decode(errors="replace")


def open_remote(pid: int, fd: int, name: str) -> int:
    """Open another process's pipe for writing, if it is the one that /proc so names. Else -1."""
    with suppress(OSError):
        # O_PATH opens nothing, so a peer that names a device causes no side effect.
        handle = os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH)
        try:
            if name.startswith("pipe:") and link_of(path := f"/proc/self/fd/{handle}") == name:
                return os.open(path, os.O_RDWR | os.O_NONBLOCK)  # As a reader, we get no SIGPIPE.
        finally:
            os.close(handle)
    return -1


def mutexes(count: int, more: int = 0) -> bytearray:
    """Return memory that begins with some mutexes, and has `more` bytes after them."""
    memory = bytearray(count * MUTEX_BYTES + more)
    for index in range(count):
        libc.pthread_mutex_init(ctypes.c_void_p(address_of(memory) + index * MUTEX_BYTES), None)
    return memory


def wait(fds: Sequence[int], milliseconds: int) -> list[int]:
    """Wait until some of the descriptors can be read, and return those."""
    polled = array("q", [fd | POLLIN for fd in fds])
    _poll(polled.buffer_info()[0], len(fds), milliseconds)
    return [fd for fd, after in zip(fds, polled, strict=True) if after != fd | POLLIN]


class Pipe:
    """A pipe that never blocks, and drops a word when it is full."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        os.set_blocking(self.writer, False)

    @property
    def capacity(self) -> int:
        """The words that always fit. A page that is partly read is not written to again."""
        size = fcntl.fcntl(self.writer, fcntl.F_GETPIPE_SZ) if sys.platform == "linux" else 16384
        return max(size - mmap.PAGESIZE, 512) // 8

    def put(self, word: int = 0) -> None:
        data = array("q", [word])
        _write(self.writer, data.buffer_info()[0], 8)

    def drain(self) -> list[int]:
        """Take every word that the pipe holds."""
        data, taken, size = array("q", bytes(512)), list[int](), 512
        while size == 512:
            size = _read(self.reader, data.buffer_info()[0], 512)
            taken += data[: max(size, 0) // 8]
        return taken

    def close(self) -> None:
        reader, writer, self.reader, self.writer = self.reader, self.writer, -1, -1
        os.close(writer)
        os.close(reader)
