"""The few CUDA driver calls that we make without torch.

torch shares memory through reference counts in files, which outlive a killed process.
"""

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache

_LAZY_PEER_ACCESS = _NON_BLOCKING = 1
_FOR_EVERY_GPU, _READ_ONLY = 1 | 2, 8


class DriverError(OSError):
    """A CUDA driver call failed."""


class _Handle(ctypes.Structure):
    """CUDA's CUipcMemHandle."""

    _fields_ = [("opaque", ctypes.c_ubyte * 64)]


class Driver:
    """The driver of one device. Make calls inside `with driver:`, which sets torch's context."""

    def __init__(self, index: int) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        device, self._context = ctypes.c_int(), c_void_p()
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)

    def __enter__(self) -> "Driver":
        self._call("cuCtxPushCurrent_v2", self._context)
        return self

    def __exit__(self, *_: object) -> None:
        self._library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise DriverError(f"{name} failed: {(text.value or b'?').decode()}")

    @property
    def context(self) -> int:
        return self._context.value or 0

    def new_stream(self, priority: int) -> int:
        stream = c_void_p()
        self._call("cuStreamCreateWithPriority", byref(stream), _NON_BLOCKING, priority)
        return stream.value or 0

    def destroy_stream(self, stream: int) -> None:
        self._call("cuStreamDestroy_v2", c_void_p(stream))

    def allocation(self, address: int) -> tuple[int, int]:
        """The start and the size of the allocation that holds an address."""
        start, size = c_uint64(), c_size_t()
        self._call("cuMemGetAddressRange_v2", byref(start), byref(size), c_uint64(address))
        return start.value, size.value

    def export(self, start: int) -> bytes:
        handle = _Handle()
        self._call("cuIpcGetMemHandle", byref(handle), c_uint64(start))
        return bytes(handle)

    def attach(self, handle: bytes) -> int:
        """Map an allocation that another process exported, and return its address here."""
        if len(handle) != ctypes.sizeof(_Handle):
            raise DriverError(f"a CUDA IPC handle cannot be {len(handle)} bytes long")
        address, parsed = c_uint64(), _Handle.from_buffer_copy(handle)
        self._call("cuIpcOpenMemHandle_v2", byref(address), parsed, _LAZY_PEER_ACCESS)
        return address.value

    def pin(self, address: int, size: int, writable: bool) -> None:
        """Pin host memory, so that every GPU's kernels can use it at that same address."""
        flags = _FOR_EVERY_GPU | (0 if writable else _READ_ONLY)
        self._call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), flags)
        self._call("cuMemHostGetDevicePointer_v2", byref(seen := c_uint64()), c_void_p(address), 0)
        if seen.value != address:
            self.unpin(address)
            raise DriverError("this GPU sees pinned memory at other addresses than its host")

    def unpin(self, address: int) -> None:
        self._library.cuMemHostUnregister(c_void_p(address))

    def detach(self, address: int) -> None:
        self._library.cuIpcCloseMemHandle(c_uint64(address))


@cache
def driver_of(index: int) -> Driver:
    return Driver(index)
