"""1P1D across two network namespaces. `make test-network` starts this in the first of them."""

from pathlib import Path

import pytest

from tests.checkpoints import random_prompt, reference_tokens, write_checkpoint
from tests.cluster import Program, Router
from tests.hosts import HERE, Network
from tests.waiting import wait_until

pytestmark = pytest.mark.network

TOKEN = "two hosts"
# Namespaces share memory, which UCX would find. This side's address is on a bridge.
ENVIRONMENT = {"KVTRANSFER_TOKEN": TOKEN, "UCX_TLS": "tcp", "UCX_TCP_BRIDGE_ENABLE": "y"}
# UCX looks for interfaces in /sys, which shows those of the namespace that mounted it.
OWN_SYSFS = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def there():
    with Network() as network:
        yield network.add_host()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint("deepseek_v3", tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("transport", ["zmq", "ucx"])
def test_the_tokens_are_transformers_and_the_kv_crossed_the_link(opened, there, model, transport):
    def start(role, host, port, *options, prefix=()):
        arguments = role, "--model", model, "--host", host, "--port", port, *options
        return opened(Program(*arguments, env=ENVIRONMENT, prefix=[*prefix, *OWN_SYSFS]))

    options = "--transport", transport, "--threads", 1, "--num-blocks", 64
    prefill = start("prefill", there.address, 7100, *options, prefix=there.enter)
    decode = start("decode", HERE, 7200, *options, "--block-size", 32)
    workers = (
        "--prefill",
        f"{there.address}:7100",
        "--decode",
        f"{HERE}:7200",
        "--min-remote-tokens",
        0,
    )
    front, router = (
        start("router", "127.0.0.1", 8000, *workers),
        Router("http://127.0.0.1:8000", TOKEN),
    )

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
        prompt, before = random_prompt(length, seed=length), there.sent()
        answer = router.complete(prompt, max_tokens=8, ignore_eos=True)
        assert answer["choices"][0]["token_ids"] == reference_tokens(model, prompt, 8)
        moved = answer["kv_transfer"]
        assert (moved["route"], moved["transport"]) == ("disaggregated", transport)
        assert moved["tokens"] == length - 1
        assert there.sent() - before >= moved["bytes"]
    assert router.total("decode", "prompt_tokens_computed") == 3
    assert ("UCX chose TCP, not RDMA" in decode.output) == (transport == "ucx")
    router.wait_until_idle()
