from pathlib import Path

import pytest

from kvtransfer.transport.ucx.nixl import Agent
from tests.ranks import RDMA_PORT


@pytest.fixture
def rdma_packets():
    """Call it for the packets that the RDMA port has received in this test. None without one."""
    if not RDMA_PORT:
        return lambda: None
    counter = Path(
        "/sys/class/infiniband/{}/ports/{}/hw_counters/rcvd_pkts".format(*RDMA_PORT.split(":"))
    )
    before = int(counter.read_text())
    return lambda: int(counter.read_text()) - before


@pytest.fixture(autouse=True)
def _every_byte_crossed_rdma(rdma_packets, monkeypatch):
    """Without this, the suite would pass as well over shared memory or TCP."""
    if not RDMA_PORT:
        yield
        return
    read, sizes = Agent.read, []

    async def counted(agent, peer, theirs, ours, waiting):
        await read(agent, peer, theirs, ours, waiting)
        sizes.append(int(ours.sizes.sum()))

    monkeypatch.setattr(Agent, "read", counted)
    yield
    assert rdma_packets() >= sum(sizes) / 4096  # RoCE's largest packet.
