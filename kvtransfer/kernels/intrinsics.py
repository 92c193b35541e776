"""The few machine operations that the CPU kernel needs and numba lacks, as portable LLVM IR.

Addresses are plain integers.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE = 64
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _typed(emit: Callable[..., Any], arity: int, returns: Any = types.void) -> Any:
    """The signature and the code of a function of `arity` integers."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = emit(builder, *arguments)
        return context.get_dummy_value() if returns is types.void else result

    return returns(*[types.int64] * arity), codegen


def _pointer(builder: Any, address: Any, kind: Any = _I8) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


@intrinsic
def memcpy(typing: Any, dst: Any, src: Any, size: Any) -> Any:
    def emit(builder: Any, dst: Any, src: Any, size: Any) -> None:
        cgutils.raw_memcpy(builder, _pointer(builder, dst), _pointer(builder, src), size, 1)

    return _typed(emit, 3)


@intrinsic
def stream_line(typing: Any, dst: Any, src: Any) -> Any:
    """Copy one line to an aligned destination, without first reading that into the cache."""

    def emit(builder: Any, dst: Any, src: Any) -> None:
        line = ir.VectorType(_I64, LINE // 8)
        value = builder.load(_pointer(builder, src, line), align=1)
        store = builder.store(value, _pointer(builder, dst, line), align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return _typed(emit, 2)


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, locality, data = _I32(0), _I32(3), _I32(1)
        builder.call(function, [_pointer(builder, address), read, locality, data])

    return _typed(emit, 1)


@intrinsic
def fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    def emit(builder: Any, address: Any, amount: Any) -> Any:
        return builder.atomic_rmw("add", _pointer(builder, address, _I64), amount, "seq_cst")

    return _typed(emit, 2, types.int64)


@intrinsic
def fence(typing: Any) -> Any:
    return _typed(lambda builder: builder.fence("seq_cst"), 0)
