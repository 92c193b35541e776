"""Python's side of the lease table in shared memory, which native/leases.py lays out."""

import mmap
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from kvtransfer.cache import memfd
from kvtransfer.layout import Ints
from kvtransfer.native import leases, pipes
from kvtransfer.native.server import MARK_BITS
from kvtransfer.plan import Watermark
from kvtransfer.rpc.v1 import transport_pb2 as pb

_MASK, _MOST_LAYERS = (1 << MARK_BITS) - 1, (1 << 63 - 2 * MARK_BITS) - 1
_READER = struct.Struct("16s3q16sq")


def mark_to_word(mark: Watermark) -> int:
    return mark.tokens | mark.ahead << MARK_BITS | min(mark.layers, _MOST_LAYERS) << 2 * MARK_BITS


def mark_from_word(word: int) -> Watermark:
    return Watermark(word & _MASK, word >> MARK_BITS & _MASK, word >> 2 * MARK_BITS)


def pack_reader(
    lease: bytes,
    pull: bytes = b"",
    rank: int = 0,
    readers: int = 0,
    binding: tuple[str, bytes] = ("", b""),
    length: int = 0,
) -> bytes:
    """Return a `leases.Reader`."""
    key, (model, digest) = xxhash.xxh3_128_digest(lease), binding
    number = 1 + (xxhash.xxh3_64_intdigest(key + pull) >> 13) if pull else 0
    bound = xxhash.xxh3_128_digest(xxhash.xxh3_128_digest(model.encode()) + digest)
    return _READER.pack(key, number, rank, readers, bound, length)


@dataclass
class Claim:
    """A pull's right to read one source rank."""

    lease: bytes
    pull: bytes
    reader: bytes
    """The same as a `leases.Reader`."""
    tables: Sequence[Ints] = ()
    """The rank's block tables, once it has granted the claim."""


class SharedTable:
    """A lease table as one process maps it, and the pipe that wakes its owner."""

    def __init__(self, memory: mmap.mmap, bell: int) -> None:
        self.words, self.bell = np.frombuffer(memory, np.int64), bell
        self.address: int = self.words.ctypes.data

    def __getitem__(self, offset: int) -> int:
        return int(self.words[offset >> 3])

    def call(self, operation: int, reader: bytes, tables: bytearray | None = None) -> int:
        """Do a reader's operation, and return a watermark or a status. Fill `tables`, if given."""
        held, out = bytearray(reader), pipes.address_of(tables) if tables else 0
        return leases.call(self.address, self.bell, operation, pipes.address_of(held), out)


class OwnTable(SharedTable):
    """A source's own table."""

    def __init__(self) -> None:
        self.file = memfd.SharedFile(leases.BYTES) if memfd.SUPPORTED else None
        memory = mmap.mmap(self.file.fd if self.file else -1, leases.BYTES)
        self.ended = pipes.Pipe()
        """Gets the slot of each lease that its readers have ended."""
        super().__init__(memfd.populate(memory, leases.SHARES_AT, write=True), self.ended.writer)

    def export(self) -> pb.LeaseTable:
        assert self.file
        file = pb.SharedFile(fd=self.file.fd, name=self.file.name)
        bell = pb.SharedFile(fd=self.bell, name=pipes.link_of(f"/proc/self/fd/{self.bell}"))
        return pb.LeaseTable(file=file, bell=bell)

    def close(self) -> None:
        self.bell = -1
        self.ended.close()
        if self.file:
            self.file.close()


class MappedTable(SharedTable):
    """The table of a source on this host. Raises OSError if it cannot be mapped."""

    def __init__(self, pid: int, table: pb.LeaseTable) -> None:
        with memfd.open_remote(pid, table.file.fd, table.file.name, "r+b") as file:
            memory = mmap.mmap(file.fileno(), leases.BYTES)
        bell = pipes.open_remote(pid, table.bell.fd, table.bell.name)
        super().__init__(memfd.populate(memory, leases.SHARES_AT, write=True), bell)

    def close(self) -> None:
        if self.bell >= 0:
            os.close(self.bell)
        self.bell = -1
