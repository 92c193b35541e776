"""vLLM's NixlConnector at its best settings, for the benchmark. vLLM loads it by this path.

NIXL's wrapper fixes its progress thread's delay at 0, which spins a core. Here prefill's thread
sleeps until an event comes, and decode polls for itself. UCX has our own transport's settings.
"""

import os
import sys
from importlib import import_module

from kvtransfer.transport.ucx.nixl import bindings

_nixl = bindings()
_package, _agent = _nixl.__name__.partition(".")[0], _nixl.nixlAgent


def _resting_agent(name, config):
    config.useProgThread, config.pthrDelay = os.environ["NIXL_ROLE"] == "kv_producer", 500_000
    return _agent(name, config)


_nixl.nixlAgent = _resting_agent
for _part in ("", "._api", "._bindings"):  # vLLM asks for the package without its CUDA version.
    sys.modules[f"nixl{_part}"] = import_module(f"{_package}{_part}")

NixlConnector = import_module("vllm.distributed.kv_transfer.kv_connector.v1.nixl").NixlConnector
