"""1P1D across two network namespaces. `make test-network` starts this in the first of them."""

import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.checkpoints import random_prompt, reference_tokens, write_checkpoint
from tests.cluster import Program, Router
from tests.waiting import wait_until

pytestmark = pytest.mark.network

HERE, THERE = "192.0.2.1", "192.0.2.2"
# Namespaces share memory, which UCX would find.
ENVIRONMENT = {"KVTRANSFER_TOKEN": "two hosts", "UCX_TLS": "tcp"}
# UCX looks for interfaces in /sys, which shows those of the namespace that mounted it.
OWN_SYSFS = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def there():
    """The words that run a command on the other host."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-network`"
    hold = ["unshare", "--net", sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        host.stdout.readline()
        enter = ["nsenter", f"--target={host.pid}", "--net", "--preserve-credentials"]
        subprocess.run(
            f"ip link add here type veth peer there netns {host.pid}".split(), check=True
        )
        for prefix, name, address in (([], "here", HERE), (enter, "there", THERE)):
            for step in (
                f"address add {address}/24 dev {name}",
                f"link set {name} up",
                "link set lo up",
            ):
                subprocess.run([*prefix, "ip", *step.split()], check=True)
        yield enter
        host.kill()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint("deepseek_v3", tmp_path_factory.mktemp("model"))


def received():
    return psutil.net_io_counters(pernic=True)["here"].bytes_recv


@pytest.mark.parametrize("transport", ["zmq", "ucx"])
def test_the_tokens_are_transformers_and_the_kv_crossed_the_link(opened, there, model, transport):
    def start(role, host, port, *options, prefix=()):
        arguments = role, "--model", model, "--host", host, "--port", port, *options
        return opened(Program(*arguments, env=ENVIRONMENT, prefix=[*prefix, *OWN_SYSFS]))

    options = "--transport", transport, "--threads", 1, "--num-blocks", 64
    prefill = start("prefill", THERE, 7100, *options, prefix=there)
    decode = start("decode", HERE, 7200, *options, "--block-size", 32)
    workers = "--prefill", f"{THERE}:7100", "--decode", f"{HERE}:7200", "--min-remote-tokens", 0
    front, router = start("router", "127.0.0.1", 8000, *workers), Router("http://127.0.0.1:8000")

    def ready():
        for program in (prefill, decode, front):
            program.check_running()
        return router.states() == ["ready", "ready"]

    wait_until(ready, 180)
    assert (
        Path(f"/proc/{prefill.process.pid}/ns/net").readlink()
        != Path("/proc/self/ns/net").readlink()
    )
    for length in (33, 200, 500):
        prompt, before = random_prompt(length, seed=length), received()
        answer = router.complete(prompt, max_tokens=8, ignore_eos=True)
        assert answer["choices"][0]["token_ids"] == reference_tokens(model, prompt, 8)
        moved = answer["kv_transfer"]
        assert (moved["route"], moved["transport"]) == ("disaggregated", transport)
        assert moved["tokens"] == length - 1
        assert received() - before >= moved["bytes"]
    assert router.total("decode", "prompt_tokens_computed") == 3
    assert ("UCX chose TCP, not RDMA" in decode.output) == (transport == "ucx")
    router.wait_until_idle()
