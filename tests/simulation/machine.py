"""Takes the place of kvtransfer.native.machine, so that native code runs here as plain Python.

Its threads are then greenlets like any other, and one may be set aside at any atomic operation.
"""

import ctypes
import itertools
import sys
from collections import deque
from types import SimpleNamespace

import numpy as np
import xxhash

from tests.simulation import clock, network

assert "kvtransfer.native.machine" not in sys.modules
sys.modules["kvtransfer.native.machine"] = sys.modules[__name__]

LINE, BZERO, Struct = 64, 0, object
libc = ctypes.CDLL(None)
native = brief = blocking = linked = lambda function: function
cuCtxPushCurrent = cuCtxPopCurrent = cuMemcpyAsync = cuLaunchKernel = None
cuStreamSynchronize = cuStreamQuery = process_vm_readv = None

shared = []
"""The ranges of addresses that other processes use too."""
_allocated, _locked, _pipes, _messages = {}, set(), {}, {}


def reset():
    for each in (shared, _allocated, _locked, _pipes, _messages):
        each.clear()


# Memory.


def struct(fields):
    members = [(name, ctypes.c_int64) for name in fields.__annotations__]
    layout = type(fields.__name__, (ctypes.Structure,), {"_fields_": members})

    def view(address):
        return layout.from_address(address)

    view.layout = layout
    return view


def size_of(view):
    return ctypes.sizeof(view.layout)


def offset_of(view, field):
    return getattr(view.layout, field).offset


def _bytes(address, size):
    return memoryview((ctypes.c_char * size).from_address(int(address))).cast("B")


def words(address, count):
    return _bytes(address, 8 * count).cast("q")


def values(address, count, dtype):
    return np.frombuffer(_bytes(address, count * np.dtype(dtype).itemsize), dtype)


def memcpy(dst, src, size):
    ctypes.memmove(int(dst), int(src), int(size))


def stream_line(dst, src):
    memcpy(dst, src, LINE)


def prefetch(address=None):
    pass


fence = prefetch


def malloc(size):
    memory = np.empty(size, np.uint8)
    _allocated[memory.ctypes.data] = memory
    return memory.ctypes.data


def free(address):
    if address:
        del _allocated[address]


def xxh3(address, size, seed):
    return ctypes.c_int64(xxhash.xxh3_64_intdigest(_bytes(address, size), seed)).value


def readlink(path, data, size):
    return libc.readlink(ctypes.c_void_p(path), ctypes.c_void_p(data), size)


# Atomics and threads.


def _word(address, often=1):
    if any(address in each for each in shared) and clock.current.random.random() < often:
        clock.current.preempt()
    return ctypes.c_int64.from_address(address)


def load(address):
    return _word(address, often=0.1).value


def store(address, value):
    _word(address, often=0.3).value = value


def fetch_add(address, amount):
    word = _word(address)
    word.value += amount
    return word.value - amount


def compare_and_swap(address, old, new):
    word = _word(address)
    if swapped := word.value == old:
        word.value = new
    return swapped


def sched_yield():
    clock.current.preempt()


def mutex_lock(address):
    if address in _locked:
        clock.current.wait(lambda: address not in _locked)
    _locked.add(address)


def mutex_unlock(address):
    _locked.discard(address)
    if clock.current.random.random() < 0.2:
        clock.current.preempt()


# Pipes.

_fds = itertools.count(1 << 20)


def _pipe():
    _pipes[fd := next(_fds) % (1 << 30)] = deque()
    return fd, fd


os = SimpleNamespace(pipe=_pipe, set_blocking=lambda *_: None, close=lambda _: None)


def write(fd, data, size):
    _pipes[fd].extend(words(data, size // 8))
    return size


def read(fd, data, size):
    count, out = min(size // 8, len(_pipes[fd])), words(data, size // 8)
    for index in range(count):
        out[index] = _pipes[fd].popleft()
    return 8 * count or -1


def poll(address, count, milliseconds):
    polled = words(address, count)
    fds = [entry & 0xFFFFFFFF for entry in polled]
    signals = [_pipes[fd] if fd in _pipes else network.current.sockets[fd].signal for fd in fds]
    # A short wait is made longer, since to simulate a thousand in each second takes too long.
    seconds = None if milliseconds < 0 else max(milliseconds / 1000, 0.03 * bool(milliseconds))
    clock.current.wait(lambda: any(signals), seconds)
    for index, signal in enumerate(signals):
        polled[index] |= bool(signal) << 48


# ZMQ.


def zmq_msg_init(message):
    return zmq_msg_init_size(message, 0)


def zmq_msg_init_size(message, size):
    _messages[message] = network.Frame(bytearray(size))
    return 0


def zmq_msg_init_data(message, data, size, free, hint):
    _messages[message] = network.Frame(_bytes(data, size))
    _messages[message].on_sent = lambda: ctypes.memset(data, 0, hint)


def zmq_msg_move(into, message):
    _messages[into] = _messages[message]
    zmq_msg_init(message)


def zmq_msg_close(message):
    del _messages[message]


def zmq_msg_data(message):
    return _messages[message].ctypes.data


def zmq_msg_size(message):
    return len(_messages[message])


def zmq_msg_more(message):
    return _messages[message].more


def zmq_msg_recv(message, socket, flags):
    if (frame := network.current.sockets[socket].take()) is None:
        return -1
    _messages[message] = frame
    return len(frame)


def zmq_msg_send(message, socket, flags):
    network.current.sockets[socket].put(_messages[message], more=flags & 2)
    return zmq_msg_init(message)
