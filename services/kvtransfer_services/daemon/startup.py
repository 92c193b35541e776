"""The first steps of a daemon that holds KV: a worker or a store. It loads torch."""

import torch

from kvtransfer import host
from kvtransfer.rpc.server import check_port, server_credentials
from kvtransfer.rpc.trust import Address
from kvtransfer.transport.manager import check_transport, resolve_nixl_backend, resolve_ucx_devices
from kvtransfer_services.daemon.process import require_threads
from kvtransfer_services.daemon.settings import CacheDaemonSettings


def check_network(settings: CacheDaemonSettings, *other_ports: int) -> None:
    """Refuse now what a connector would refuse only after a long start."""
    check_transport(settings.transport)
    server_credentials(settings.trust)
    for port in (settings.port, *other_ports):
        check_port(Address(settings.host, port), settings.trust)
    resolve_ucx_devices(settings.ucx_devices, None, settings.trust)
    resolve_nixl_backend(settings.nixl_backend, settings.trust)


def use_threads(count: int | None) -> None:
    """Set torch's threads. The default is its own choice, within the cgroup's quota."""
    require_threads(count or 1)
    torch.set_num_threads(count or min(torch.get_num_threads(), host.cores()))
