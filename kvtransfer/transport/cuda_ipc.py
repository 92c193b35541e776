"""Share device memory between processes, through the CUDA driver.

torch's own sharing keeps reference counts in files that outlive a killed process.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from kvtransfer.errors import TransportUnavailableError

_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = [("opaque", ctypes.c_ubyte * 64)]


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise TransportUnavailableError(f"{name} failed: {(text.value or b'?').decode()}")


@contextmanager
def _context(index: int) -> Iterator[None]:
    """The context that torch uses on that device, which a new thread does not have yet."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent_v2(ctypes.byref(context))
        _driver().cuDevicePrimaryCtxRelease_v2(device)


def allocation(device: int, address: int) -> tuple[int, int]:
    """The start and the size of the allocation that holds an address."""
    start, size = ctypes.c_uint64(), ctypes.c_size_t()
    with _context(device):
        pointer = ctypes.c_uint64(address)
        _call("cuMemGetAddressRange_v2", ctypes.byref(start), ctypes.byref(size), pointer)
    return start.value, size.value


def export(device: int, start: int) -> bytes:
    handle = _Handle()
    with _context(device):
        _call("cuIpcGetMemHandle", ctypes.byref(handle), ctypes.c_uint64(start))
    return bytes(handle)


def attach(device: int, handle: bytes) -> int:
    """Map an exported allocation, and return its address here."""
    if len(handle) != ctypes.sizeof(_Handle):
        raise TransportUnavailableError(f"a CUDA IPC handle cannot be {len(handle)} bytes long")
    address, parsed = ctypes.c_uint64(), _Handle.from_buffer_copy(handle)
    with _context(device):
        _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), parsed, _LAZY_PEER_ACCESS)
    return address.value


def detach(device: int, address: int) -> None:
    with _context(device):
        _driver().cuIpcCloseMemHandle(ctypes.c_uint64(address))
