"""Checks the devices and the limits that the transports need of this host."""

import os
import resource
import shutil
from pathlib import Path

from kvtransfer.transport.ucx import rdma
from kvtransfer_services.doctor import Finding

_UCX_SHARED_BYTES = 64 << 20


def findings() -> list[Finding]:
    return [_rdma_devices(), _locked_memory(), _shared_memory()]


def _rdma_devices() -> Finding:
    ports, active = rdma.ports(), rdma.active_ports()
    if not ports:
        detail = "there is none, so between hosts `auto` takes zmq; is the NIC's driver loaded?"
    elif not active:
        states = ", ".join(f"{name} is {state}" for name, state in ports.items())
        detail = f"{states}; check the cable, and on InfiniBand the subnet manager"
    elif not any(os.access(node, os.W_OK) for node in Path("/dev/infiniband").glob("uverbs*")):
        detail = "/dev/infiniband/uverbs* cannot be opened; give the container those devices"
    else:
        return Finding("RDMA devices", True, ", ".join(active))
    return Finding("RDMA devices", False, detail)


def _locked_memory() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding("locked memory", True, "unlimited")
    return Finding(
        "locked memory",
        False,
        f"limited to {limit / 2**20:g} MiB, and RDMA locks the whole pool; "
        "run `ulimit -l unlimited`, or lift the container's memlock limit (IPC_LOCK serves only "
        "root)",
    )


def _shared_memory() -> Finding:
    free = shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0
    detail = f"{free / 2**20:,.0f} MiB free in /dev/shm"
    if free < _UCX_SHARED_BYTES:
        detail += "; ucx within one host needs more (--shm-size), though local does not"
    return Finding("shared memory", free >= _UCX_SHARED_BYTES, detail)
