"""What native code is built from: the compiler's decorators, structs, atomics and C functions.

The simulation replaces this one module, and then runs the rest of the package as plain Python.
"""

import ctypes
import fcntl
import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import xxhash._xxhash
import zmq.backend.cython._zmq
from llvmlite import binding, ir
from numba import carray, cfunc, from_dtype, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

LINE = 64
"""The bytes of a cache line."""

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:12]

_linked: list[object] = []
"""Keeps the code of the linked functions."""

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Fields = TypeVar("_Fields")


def native(function: _Function) -> _Function:
    """Mark a function that only native code calls."""
    return cast(_Function, register_jitable(error_model="numpy")(function))


def _compile(function: Callable[..., Any], compiler: Any, **options: bool) -> Any:
    """Compile a function of integers now, or load it from numba's cache."""
    # That cache notices a change in the function's own file only, and not in what it calls.
    function.__qualname__ += f"_{_VERSION}"
    arguments = (types.int64,) * len(inspect.signature(function).parameters)
    signature = types.int64(*arguments) if compiler is cfunc else [arguments]
    with open(__file__, "rb") as lock:  # Of processes that start together, only one compiles.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        return compiler(signature, cache=True, error_model="numpy", **options)(function)


def linked(function: _Function) -> _Function:
    """Compile a large function of integers once. A `native` one is compiled into each caller."""
    name, arity = f"{function.__module__}.{function.__name__}", function.__code__.co_argcount
    _linked.append(compiled := _compile(function, cfunc))
    return cast(_Function, _external(name, compiled.address, arity, types.int64))


def _external(name: str, address: int, arity: int, returns: Any) -> Any:
    binding.add_symbol(f"kvtransfer_{name}", address)
    return types.ExternalFunction(f"kvtransfer_{name}", returns(*[types.int64] * arity))


def brief(function: _Function) -> _Function:
    """Compile a function of integers that never waits. It keeps Python's lock.

    Beside a busy thread, to get the lock back costs a switch interval: 5 ms.
    """
    return cast(_Function, _compile(function, njit))


def blocking(function: _Function) -> _Function:
    """Compile a function of integers that runs with Python's lock released."""
    return cast(_Function, _compile(function, njit, nogil=True))


# Memory.


def _operation(emit: Callable[..., Any], returns: Any = types.void) -> Any:
    """Make a function of integers from the LLVM instructions that `emit` builds."""
    arity = len(inspect.signature(emit).parameters) - 1

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = emit(builder, *arguments)
        return context.get_dummy_value() if returns is types.void else result

    typed = returns(*[types.int64] * arity), codegen
    by_arity: list[Callable[..., Any]] = [
        lambda typing: typed,
        lambda typing, a: typed,
        lambda typing, a, b: typed,
        lambda typing, a, b, c: typed,
    ]
    return intrinsic(by_arity[arity])


def _pointer(builder: Any, address: Any, kind: Any = _I8) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


class Struct:
    """Tells type checkers that `Name(address)` is a view of a `struct`."""

    def __init__(self, address: int) -> None: ...


def struct(fields: type[_Fields]) -> type[_Fields]:
    """Declare a C struct of 64-bit integers, for native code and for Python."""
    names = list(fields.__annotations__)
    members = {"_fields_": [(name, ctypes.c_int64) for name in names]}
    layout: Any = type(fields.__name__, (ctypes.Structure,), members)
    record = from_dtype(np.dtype([(name, np.int64) for name in names]))
    to_record = _operation(lambda b, at: _pointer(b, at, ir.ArrayType(_I8, record.size)), record)

    def view(address: int) -> Any:
        return layout.from_address(address)

    def compiled(address):  # type: ignore[no-untyped-def]
        return lambda address: to_record(address)

    overload(view, strict=False)(compiled)
    view.__dict__["fields"] = names
    return cast(type[_Fields], view)


def size_of(view: Any) -> int:
    return 8 * len(view.fields)


def offset_of(view: Any, field: str) -> int:
    return int(8 * view.fields.index(field))


_to_pointer = _operation(lambda b, at: _pointer(b, at), types.voidptr)


@native
def words(address: int, count: int) -> Any:
    """View memory as an array of int64."""
    return carray(_to_pointer(address), count, np.int64)


@native
def values(address: int, count: int, dtype: Any) -> Any:
    return carray(_to_pointer(address), count, dtype)


def _memcpy(builder: Any, dst: Any, src: Any, size: Any) -> None:
    cgutils.raw_memcpy(builder, _pointer(builder, dst), _pointer(builder, src), size, 1)


def _stream_line(builder: Any, dst: Any, src: Any) -> None:
    """Copy one line to an aligned destination, without first reading that into the cache."""
    line = ir.VectorType(_I64, LINE // 8)
    value = builder.load(_pointer(builder, src, line), align=1)
    store = builder.store(value, _pointer(builder, dst, line), align=LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


def _prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    read, locality, data = _I32(0), _I32(3), _I32(1)
    builder.call(function, [_pointer(builder, address), read, locality, data])


memcpy, prefetch = _operation(_memcpy), _operation(_prefetch)
stream_line = _operation(_stream_line)

# Atomics. Each is sequentially consistent, also between processes.

fence = _operation(lambda b: b.fence("seq_cst"))
load = _operation(lambda b, at: b.load_atomic(_pointer(b, at, _I64), "seq_cst", 8), types.int64)
store = _operation(lambda b, at, new: b.store_atomic(new, _pointer(b, at, _I64), "seq_cst", 8))
fetch_add = _operation(
    lambda b, at, amount: b.atomic_rmw("add", _pointer(b, at, _I64), amount, "seq_cst"), types.int64
)
compare_and_swap = _operation(
    lambda b, at, old, new: b.extract_value(
        b.cmpxchg(_pointer(b, at, _I64), old, new, "seq_cst"), 1
    ),
    types.boolean,
)

# C functions.

libc = ctypes.CDLL(None)
_zmq, _xxhash = (ctypes.CDLL(each.__file__) for each in (zmq.backend.cython._zmq, xxhash._xxhash))
_cuda = libc
with suppress(OSError):
    _cuda = ctypes.CDLL("libcuda.so.1")


def _address(library: ctypes.CDLL, *names: str) -> int:
    """Find the first of some functions."""
    name = next((name for name in names if hasattr(library, name)), names[-1])
    # CUDA's functions and Linux's own are never called where they are missing, but must link.
    found = getattr(libc, name, libc.abort) if library is libc else library[name]
    return ctypes.cast(found, ctypes.c_void_p).value or 0


def _function(library: ctypes.CDLL, name: str, arity: int, returns: Any = types.int32) -> Any:
    return _external(name, _address(library, name), arity, returns)


BZERO = _address(libc, "bzero")
malloc = _function(libc, "malloc", 1, types.int64)
free = _function(libc, "free", 1, types.void)
read = _function(libc, "read", 3, types.int64)
write = _function(libc, "write", 3, types.int64)
poll = _function(libc, "poll", 3)
readlink = _function(libc, "readlink", 3, types.int64)
process_vm_readv = _function(libc, "process_vm_readv", 6, types.int64)
sched_yield = _function(libc, "sched_yield", 0)
mutex_lock = _function(libc, "pthread_mutex_lock", 1)
mutex_unlock = _function(libc, "pthread_mutex_unlock", 1)

# From xxhash 4 on, a second function chooses the widest vectors that the processor has.
_XXH3 = _address(_xxhash, "XXH3_64bits_withSeed_dispatch", "XXH3_64bits_withSeed")
xxh3 = _external("xxh3", _XXH3, 3, types.int64)

zmq_msg_init = _function(_zmq, "zmq_msg_init", 1)
zmq_msg_init_size = _function(_zmq, "zmq_msg_init_size", 2)
zmq_msg_init_data = _function(_zmq, "zmq_msg_init_data", 5)
zmq_msg_move = _function(_zmq, "zmq_msg_move", 2)
zmq_msg_close = _function(_zmq, "zmq_msg_close", 1)
zmq_msg_data = _function(_zmq, "zmq_msg_data", 1, types.int64)
zmq_msg_size = _function(_zmq, "zmq_msg_size", 1, types.int64)
zmq_msg_more = _function(_zmq, "zmq_msg_more", 1)
zmq_msg_recv = _function(_zmq, "zmq_msg_recv", 3)
zmq_msg_send = _function(_zmq, "zmq_msg_send", 3)

cuCtxPushCurrent = _function(_cuda, "cuCtxPushCurrent_v2", 1)
cuCtxPopCurrent = _function(_cuda, "cuCtxPopCurrent_v2", 1)
cuMemcpyAsync = _function(_cuda, "cuMemcpyAsync", 4)
cuLaunchKernel = _function(_cuda, "cuLaunchKernel", 11)
cuStreamSynchronize = _function(_cuda, "cuStreamSynchronize", 1)
cuStreamQuery = _function(_cuda, "cuStreamQuery", 1)
