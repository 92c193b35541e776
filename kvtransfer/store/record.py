"""An entry as it is kept on disk and in a backend: a header, and then its bytes.

docs/store.md documents this format. What one release wrote, every later one must read.
"""

import struct
from typing import NamedTuple

import xxhash

from kvtransfer.errors import CorruptDataError

FORMAT = 1
_MAGIC = b"KVTS"
_HEADER = struct.Struct("<4sI32s32sQQ")
HEADER_BYTES = _HEADER.size


class Header(NamedTuple):
    """The start of a record. Its checksum covers both keys and the payload."""

    key: bytes
    parent: bytes
    size: int
    checksum: int

    @classmethod
    def of(cls, key: bytes, parent: bytes, payload: memoryview) -> "Header":
        digest = xxhash.xxh3_64(key + parent)
        digest.update(payload)
        return cls(key, parent, len(payload), digest.intdigest())

    @classmethod
    def parse(cls, data: bytes) -> "Header":
        if len(data) != HEADER_BYTES:
            raise CorruptDataError("its header is cut short")
        magic, version, *fields = _HEADER.unpack(data)
        if (magic, version) != (_MAGIC, FORMAT):
            raise CorruptDataError(f"it is no entry of format {FORMAT}")
        return cls(*fields)

    def __bytes__(self) -> bytes:
        return _HEADER.pack(_MAGIC, FORMAT, *self)


def check_record(header: bytes, key: bytes, parent: bytes, payload: memoryview, size: int) -> None:
    """Raise unless what was read is this key's entry, intact, with a payload of `size` bytes."""
    if len(payload) != size:
        raise CorruptDataError(f"it has {len(payload)} bytes, not {size}")
    if Header.parse(header) != Header.of(key, parent, payload):
        raise CorruptDataError("it fails its checksum")
