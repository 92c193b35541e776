"""The real connector, transports, engine and worker, imported anew on the simulated world.

It changes this process for good, so only `python -m tests.simulation` imports it.
"""

import builtins
import importlib
import sys
from contextlib import nullcontext
from types import SimpleNamespace

from kvtransfer.rpc.v1 import transport_pb2 as pb
from tests.simulation import machine, network, stdlib

_SIMULATED = (
    "kvtransfer.adapter",
    "kvtransfer.connector",
    "kvtransfer.transport",
    "kvtransfer_services.engine.engine",
    "kvtransfer_services.worker",
)
_zmq = importlib.import_module("zmq")
_MODULES = stdlib.MODULES | {
    "zmq": SimpleNamespace(**vars(_zmq) | vars(network.zmq)),
    "zmq.utils.monitor": network.monitor,
}
_real_import = builtins.__import__


def _import(name, globals=None, *more, **named):
    simulated = name in _MODULES and (globals or {}).get("__name__", "").startswith(_SIMULATED)
    return _MODULES[name] if simulated else _real_import(name, globals, *more, **named)


assert not any(name.startswith(_SIMULATED) for name in sys.modules)
builtins.__import__ = _import
worker = importlib.import_module("kvtransfer_services.worker.worker")
builtins.__import__ = _real_import


def module(name):
    return sys.modules[
        next(
            full
            for full in sys.modules
            if full.endswith(f".{name}") and full.startswith("kvtransfer")
        )
    ]


connector, engine = module("connector.connector"), module("engine.engine")
ucx, zmq = module("ucx.transport"), module("transport.zmq")
device, jobs, leases = (module(f"native.{name}") for name in ("device", "jobs", "leases"))

# The edges: sockets, devices and files.
worker.check_network = lambda *_: None
connector.Server, connector._check_descriptors = network.Server, lambda _: None
module("reader.connections").dial = lambda address, *_: network.Channel(address.port)
module("chunks.port").Authenticator = lambda *_: SimpleNamespace(keys=pb.DataPort())
module("native.pipes").os = module("transport.table").os = machine.os
module("native.pipes").Pipe.capacity = 3 * 2
module("native.pipes").open_remote = lambda pid, fd, name: fd
ucx.Agent, ucx.rdma = (
    network.Agent,
    SimpleNamespace(tcp_received=lambda *_, **__: {}, active_ports=list),
)
engine.on_device = lambda _: nullcontext()
connector.resolve_ucx_devices = lambda *_: "lo"
module("kernels").thread_count = lambda _: 2

# Buffers so small that a few tokens take several tiles or chunks, and compete for them.
module("kernels").Kernel.tile_bytes, module("transport.sink")._LANE_TILES = 32, 2
ucx._STEP_BYTES, ucx._PROBE_BYTES = 64, 8
zmq._CHUNK_BYTES, zmq._STAGING_BYTES, zmq._SMALLEST_TILE, zmq._HOST_TILE = 64, 3 * 64, 32, 32
module("chunks.client")._LANE_TILES = module("chunks.client")._CHUNKS_PER_TURN = 3
vars(module("native.server")).update(BUFFERS=3, BUFFER_BYTES=128, WATCHERS=2)
ucx.CHUNK_BYTES = module("ucx.staging").CHUNK_BYTES = ucx._SMALLEST_TILE = 64
vars(module("native.slots")).update(COUNT=2, BYTES=64)
# A lease table so small that a slot is soon another lease's.
vars(leases).update(
    BUCKETS=1, WAYS=5, SHARES_AT=4096, TABLES_AT=4096 + 5 * leases.SHARES_BYTES, BYTES=1 << 16
)
jobs._SPINS = 2
