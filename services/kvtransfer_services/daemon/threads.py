"""How many threads torch computes on."""

import torch

from kvtransfer import host


def use_threads(count: int | None) -> None:
    """By default torch's own choice, which knows nothing of a cgroup's quota."""
    torch.set_num_threads(count or min(torch.get_num_threads(), host.cores()))
