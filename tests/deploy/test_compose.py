"""The Compose files, as Compose reads them. tests/containers runs them."""

from pathlib import Path

import pytest

from tests.cluster import ROOT
from tests.deploy.manifests import STACKS, compose

pytestmark = pytest.mark.deploy


@pytest.mark.parametrize("stack", STACKS)
def test_only_the_router_is_published_and_only_on_loopback(stack, tmp_path):
    services = compose(stack, tmp_path)
    ports = [(name, p["host_ip"]) for name in services for p in services[name].get("ports", ())]
    assert ports == [("router", "127.0.0.1")]
    assert all(service["read_only"] for service in services.values())


@pytest.mark.parametrize("stack", ["gpu", "vllm"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_gpu_workers_get_what_local_and_ucx_need(stack, role, tmp_path):
    worker = compose(stack, tmp_path, RDMA_DEVICES="/dev/infiniband")[role]
    assert (worker["pid"], worker["ipc"], worker["ulimits"]) == ("host", "host", {"memlock": -1})
    assert [device["source"] for device in worker["devices"]] == ["/dev/infiniband"]
    [gpus] = worker["deploy"]["resources"]["reservations"]["devices"]
    assert (gpus["capabilities"], gpus["count"]) == (["gpu"], -1)
    assert not {"cpus", "mem_limit"} & worker.keys()


def test_the_profile_adds_both_servers_on_loopback_with_files_that_exist(tmp_path):
    services = compose("cpu", tmp_path, COMPOSE_PROFILES="monitoring")
    for name in ("prometheus", "grafana"):
        assert [port["host_ip"] for port in services[name]["ports"]] == ["127.0.0.1"]
        files = [each["source"] for each in services[name]["volumes"] if each["type"] == "bind"]
        assert files and all((ROOT / Path(file).relative_to(tmp_path)).exists() for file in files)
