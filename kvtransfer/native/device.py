"""Runs a tile on whichever device holds the pool. On a GPU, it launches kernels/cuda.py."""

from kvtransfer.native import host, status
from kvtransfer.native.machine import (
    Struct,
    brief,
    cuCtxPopCurrent,
    cuCtxPushCurrent,
    cuLaunchKernel,
    cuMemcpyAsync,
    cuStreamQuery,
    cuStreamSynchronize,
    free,
    linked,
    malloc,
    memcpy,
    native,
    offset_of,
    struct,
    words,
)
from kvtransfer.native.tiles import SUM, Tile, loops, pack_into
from kvtransfer.plan.planner import MAX_PLANES, MAX_RUNS

VECTORS = 512
"""The vectors that one block of the GPU's threads moves."""
HEADER = 18
"""The entries of a launch's table before its arrays. The last two are for checksums."""
TABLE = HEADER + 2 * MAX_PLANES + 3 * MAX_RUNS


@struct
class Stream(Struct):
    """What one thread needs to use a GPU. In host memory, the address 0 takes its place."""

    context: int
    handle: int
    kernels: int
    """For vectors of 1, 2, 4, 8 and 16 bytes: the function, its threads and its shared memory."""
    host_table: int
    staging: int
    """Pinned memory for one chunk."""
    table: int
    """The table in device memory. With `null`, it makes the kernel's arguments."""
    null: int
    argument_0: int
    argument_1: int
    argument_2: int


_TABLE, _NULL, _ARGUMENTS = (offset_of(Stream, name) for name in ("table", "null", "argument_0"))


@native
def _fill_table(into: int, address: int) -> tuple[int, int, int]:
    """Write a launch's table. Return its length, the log2 of its vector's bytes, and its blocks."""
    table, tile, (outer, inner, width) = words(into, TABLE), Tile(address), loops(address)
    planes, runs, arrays = tile.planes, tile.runs, into + 8 * HEADER
    table[8], table[9], table[10] = inner.src, outer.src, tile.src_token
    table[11], table[12], table[13] = inner.dst, outer.dst, tile.dst_token
    table[14], table[15], table[16], table[17] = runs, planes, tile.mode == SUM, 0
    memcpy(arrays, tile.src_planes, 8 * planes)
    memcpy(arrays + 8 * planes, tile.dst_planes, 8 * planes)
    memcpy(arrays + 16 * planes, tile.src_runs, 8 * runs)
    memcpy(arrays + 16 * planes + 8 * runs, tile.dst_runs, 8 * runs)
    memcpy(arrays + 16 * (planes + runs), tile.counts, 8 * runs)
    bits, longest = 16 | width, 0
    for at in range(8, 14):
        bits |= table[at]
    for place in words(arrays, 2 * (planes + runs)):
        bits |= place
    for count in words(tile.counts, runs):
        longest = max(longest, count)
    shift, vectors = 0, runs
    while not bits >> shift & 1:
        shift += 1
    table[0], table[2], table[4], table[6] = width >> shift, inner.size, outer.size, longest
    for at in range(0, 8, 2):
        table[at + 1] = 0xFFFFFFFF // table[at]
        vectors *= table[at]
    return HEADER + 2 * planes + 3 * runs, shift, -(-vectors // VECTORS)


@native
def _launch(address: int, tile: int) -> int:
    stream = Stream(address)
    length, shift, blocks = _fill_table(stream.host_table, tile)
    table, kernel = words(stream.host_table, HEADER), words(stream.kernels + 24 * shift, 3)
    # Triton adds up to two arguments for scratch memory, of which this kernel has none.
    stream.argument_0, stream.argument_1 = address + _TABLE, address + _NULL
    stream.argument_2, arguments, total = address + _NULL, address + _ARGUMENTS, 8 * (HEADER - 1)
    if cuCtxPushCurrent(stream.context):
        return status.DEVICE
    failed = cuMemcpyAsync(stream.table, stream.host_table, 8 * length, stream.handle)
    function, threads, shared = kernel[0], kernel[1], kernel[2]
    failed = failed or cuLaunchKernel(
        function, blocks, Tile(tile).planes, 1, threads, 1, 1, shared, stream.handle, arguments, 0
    )
    if Tile(tile).mode == SUM:
        failed |= cuMemcpyAsync(stream.host_table + total, stream.table + total, 8, stream.handle)
    failed |= cuStreamSynchronize(stream.handle)
    cuCtxPopCurrent(arguments)
    return status.DEVICE if failed else int(table[HEADER - 1] & host.SUM_MASK)


@linked
def run(stream: int, pid: int, tile: int) -> int:
    """Run a tile, whose source is in that process's memory if `pid` is not 0.

    Return its checksum or 0, or a status, once nothing can land any more.
    """
    if stream:
        return _launch(stream, tile)
    scratch = malloc(host.SCRATCH)
    if not scratch:
        return status.NO_MEMORY
    if pid and host.is_in_one_order(tile):
        result = 0 if host.read(pid, tile, scratch) else status.UNREADABLE
    else:
        staged = host.stage(pid, tile) if pid else 0
        result = host.run(tile, scratch) if staged or not pid else status.UNREADABLE
        free(staged)
    free(scratch)
    return result


@native
def checksum(stream: int, tile: int) -> int:
    """Return the checksum of a tile's source, or a status. The tile must have `ROOM`."""
    pack_into(tile, 0)
    Tile(tile).mode = SUM
    return run(stream, 0, tile)


@brief
def is_idle(context: int, handle: int) -> bool:
    """Whether a CUDA stream has no work left."""
    if cuCtxPushCurrent(context):
        return False
    idle, popped = not cuStreamQuery(handle), malloc(8)
    cuCtxPopCurrent(popped)
    free(popped)
    return idle
