"""The real connector, transports, engine and worker, imported anew on the simulated world.

It changes this process for good, so only `python -m tests.simulation` imports it.
"""

import builtins
import importlib
import sys
from contextlib import nullcontext
from types import SimpleNamespace

from kvtransfer.rpc.v1 import transport_pb2 as pb
from tests.simulation import network, stdlib

_SIMULATED = (
    "kvtransfer.adapter",
    "kvtransfer.connector",
    "kvtransfer.transport",
    "kvtransfer_services.engine.engine",
    "kvtransfer_services.worker",
)
_zmq = importlib.import_module("zmq")
_MODULES = stdlib.MODULES | {"zmq": SimpleNamespace(**vars(_zmq) | vars(network.zmq))}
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
        next(full for full in sys.modules if full.endswith(f".{name}") and "kvtransfer" in full)
    ]


connector, engine = module("connector.connector"), module("engine.engine")
lanes, ucx = module("chunks.client"), module("ucx.transport")


def _connect(link, check):
    socket = network.Socket()
    socket.connect(link.address.port)
    return lanes._DataSocket(socket)


# The edges: sockets, devices and files.
worker.check_network = lambda *_: None
connector.Server, connector.shortcut = network.Server, SimpleNamespace(SUPPORTED=False)
module("reader.connections").dial = lambda address, *_: network.Channel(address.port)
module("chunks.server").Authenticator = lambda *_: SimpleNamespace(keys=pb.DataPort())
lanes.ChunkLink._connect = _connect
ucx.Agent, ucx.rdma = (
    network.Agent,
    SimpleNamespace(tcp_received=lambda *_, **__: {}, active_ports=list),
)
engine.on_device = lambda _: nullcontext()
connector.resolve_ucx_devices = lambda *_: "lo"

# Buffers so small that a few tokens take several chunks, and compete for them.
module("transport.sink")._STEP_BYTES = ucx._STEP_BYTES = 64
module("transport.zmq")._CHUNK_BYTES, module("transport.zmq")._STAGING_BYTES = 64, 3 * 64
for _each in (ucx, module("ucx.staging")):
    _each.SLOTS, _each.SLOT_BYTES = 2, 64
ucx._PROBE_BYTES = 8
