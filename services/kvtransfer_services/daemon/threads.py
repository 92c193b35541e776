"""How many threads torch computes on."""

import torch

from kvtransfer import host
from kvtransfer_services.daemon.process import require_threads


def use_threads(count: int | None) -> None:
    """Set torch's threads. The default is its own choice, within the cgroup's quota."""
    require_threads(count or 1)
    torch.set_num_threads(count or min(torch.get_num_threads(), host.cores()))
