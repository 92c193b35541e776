"""docker-compose.yml on real Docker, with every answer compared with transformers'."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from transformers import AutoTokenizer

from tests.checkpoints import SMOLLM2, random_prompt, reference_tokens
from tests.cluster import START_SECONDS
from tests.containers.docker import build_target, docker, import_tree
from tests.containers.engines import IMAGES
from tests.load import Load
from tests.waiting import wait_until

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1200)]

SMALL = {"KVTRANSFER_MODEL": "/cache/model", "WORKER_CPUS": 1, "WORKER_MEMORY": "1g"}


def bytes_sent(container):
    table = Path(f"/proc/{container['State']['Pid']}/net/dev").read_text()
    return int(re.search(r"eth0:(.*)", table)[1].split()[8])


def test_the_default_cluster_answers_as_transformers_does(project, opened):
    opened(project.used())
    name = f"models--{SMOLLM2.replace('/', '--')}"
    hub = Path(HF_HUB_CACHE, name)
    snapshot = Path("snapshots", (hub / "refs/main").read_text())
    (copy := project.folder.parent / name).mkdir()
    subprocess.run(["cp", "-rL", "--parents", "refs", snapshot, copy], cwd=hub, check=True)
    subprocess.run(["chmod", "-R", "a+rX", copy], check=True)
    project.add_to_cache(copy, f"/cache/huggingface/hub/{name}")
    router = project.up()

    messages = [{"role": "user", "content": "What is a lighthouse, and why do ships need one?"}]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    [prefill] = project.containers("prefill")
    before = bytes_sent(prefill)
    body = {"messages": messages, "max_tokens": 24, "temperature": 0}
    answer = router.http.post("/v1/chat/completions", json=body).json()
    expected = tokenizer.decode(reference_tokens(SMOLLM2, prompt, 24))
    assert answer["choices"][0]["message"]["content"] == expected
    moved = answer["kv_transfer"]
    assert (moved["route"], moved["transport"]) == ("disaggregated", "zmq")
    assert moved["tokens"] == len(prompt) - 1
    assert bytes_sent(prefill) - before >= moved["bytes"] > 1e6
    status = json.loads(project.compose("exec", "router", "kvtransfer", "status", "--json"))
    assert [worker["state"] for worker in status["workers"]] == ["ready", "ready"]


def test_each_daemon_may_start_before_those_that_it_needs(project, opened):
    opened(project.used(**SMALL))
    project.compose("up", "--detach", "router")
    project.await_log("router", "waiting for")
    token = project.token()
    assert len(token) == 64
    assert project.compose("exec", "router", "stat", "-c%a", "/run/kvtransfer/token") == "600"
    [front] = project.containers("router")
    with pytest.raises(AssertionError, match="503"):
        docker("exec", front["Id"], *front["Config"]["Healthcheck"]["Test"][1:], "--show-error")
    project.up("router", "decode", "prefill")
    project.await_log("decode", "waiting for the store store:7100")
    project.up()
    assert project.token() == token

    project.compose("stop")
    assert {each["State"]["ExitCode"] for each in project.containers()} == {0}
    assert "Traceback" not in project.logs()


def serves_from(router, load, addresses):
    """Whether just these workers are ready, and each has had requests."""
    load.check()
    rows = {row["address"].removesuffix(":7100"): row for row in router.workers()}
    return rows.keys() == addresses and all(
        row["state"] == "ready" and row["requests_total"] > 5 for row in rows.values()
    )


def test_it_scales_up_and_down_under_load(project, opened, talks):
    router = opened(project.used(**SMALL)).up()
    with Load([router], talks).running(clients=6) as load:
        for prefill, decode in (2, 3), (1, 1):
            load.await_answers(20)
            project.up(f"--scale=prefill={prefill}", f"--scale=decode={decode}")
            workers = project.addresses("prefill", "decode")
            assert len(workers) == prefill + decode
            wait_until(lambda: serves_from(router, load, workers), START_SECONDS, 0.25)  # noqa: B023
        load.await_answers(20)

        def saved():
            return sum(row["store"]["saved_tokens"] for row in router.workers("prefill"))

        project.up("--force-recreate", "--no-deps", "store")
        before = saved()
        wait_until(lambda: saved() > before, every=0.25)
    load.check()
    assert load.counts["disaggregated"] == load.counts["disaggregated over zmq"] > 50
    assert not load.counts["recomputed"]
    router.wait_until_idle()


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_killed_worker_loses_no_request_and_comes_back(project, opened, talks, role):
    router = opened(project.used(**SMALL)).up("--scale=decode=2")
    victim = project.containers(role)[0]

    def is_back():
        [now] = json.loads(docker("inspect", victim["Id"]))
        return now["RestartCount"] == 1 and now["State"]["Health"]["Status"] == "healthy"

    with Load([router], talks).running(clients=6) as load:
        load.await_answers(20)
        # Docker would not restart a container that it killed itself.
        os.kill(victim["State"]["Pid"], signal.SIGKILL)
        load.await_answers(20)
        wait_until(is_back, START_SECONDS, 0.5)
        workers = project.addresses("prefill", "decode")
        wait_until(lambda: serves_from(router, load, workers), START_SECONDS, 0.25)
    load.check()
    router.wait_until_idle()


def test_the_store_keeps_its_entries_across_down_and_up(project, opened, model):
    router = opened(project.used(**SMALL)).up()
    prompt = random_prompt(600, seed="kept")
    expected = reference_tokens(model, prompt, 8)

    def tokens_from_the_store(router):
        answer = router.complete(prompt, max_tokens=8, ignore_eos=True)
        assert answer["choices"][0]["token_ids"] == expected
        return sum(worker["store"]["loaded_tokens"] for worker in router.workers())

    assert tokens_from_the_store(router) == 0
    wait_until(lambda: router.workers("prefill")[0]["store"]["saved_tokens"], every=0.25)
    project.compose("down")
    assert docker("ps", "--all", "--quiet") == ""
    router = project.up()
    assert int(re.search(r"/store holds (\d+) entries", project.logs("store"))[1]) >= 2
    wait_until(lambda: tokens_from_the_store(router) == 512, every=0.25)


def test_the_root_is_read_only_and_the_limits_are_enforced(project, opened):
    opened(project.used(**SMALL | {"WORKER_CPUS": 0.5, "STORE_MEMORY": "768m"}))

    def in_a_worker(script):
        command = "docker", "compose", "run", "--rm", "--entrypoint=python", "decode", "-c", script
        return subprocess.run(command, cwd=project.folder, capture_output=True, text=True)

    assert in_a_worker("import os; print(os.getuid())").stdout == "10001\n"
    assert "Read-only file system" in in_a_worker("open('/var/tmp/a', 'w')").stderr
    assert in_a_worker("b'1' * (768 << 20)").returncode == 0
    beyond_memory_and_swap = in_a_worker("b'1' * (2560 << 20)")
    assert beyond_memory_and_swap.returncode == 128 + signal.SIGKILL
    spin = """
import glob, time
while time.process_time() < 1: pass
print(open(glob.glob("/sys/fs/cgroup/**/cpu.stat", recursive=True)[0]).read())
"""
    assert int(re.search(r"nr_throttled (\d+)", in_a_worker(spin).stdout)[1]) > 0

    project.configure(**SMALL | {"WORKER_CPUS": 1.5, "STORE_MEMORY": "768m"})
    project.up()
    pool = re.search(r"\((\d+) MiB of float32\).*threads: 1", project.logs("decode"))
    tier = re.search(r"the memory tier takes (\d+) MiB", project.logs("store"))
    assert 0 < int(pool[1]) < 1024 / 4 and 0 < int(tier[1]) < 768 / 2


def test_compilers_keep_their_caches_where_code_may_run(project, opened):
    opened(project.used(**SMALL))
    script = """
import os, numba
from torch._inductor.runtime.cache_dir_utils import cache_dir, triton_cache_dir
for folder in ("/tmp", cache_dir(), triton_cache_dir(0), numba.config.CACHE_DIR):
    os.makedirs(folder, exist_ok=True)
    print(folder.split("/")[1], bool(os.statvfs(folder).f_flag & os.ST_NOEXEC))
"""
    printed = project.compose("run", "--rm", "--entrypoint=python", "decode", "-c", script)
    assert printed.splitlines() == ["tmp True", *["cache False"] * 3]


def test_the_demo_runs_from_the_wheel(project):
    options = "--model=/cache/model", "--max-tokens=4", "--prompt=What is a lighthouse?"
    printed = docker(
        "run", "--rm", "--volume=kvtransfer_cache:/cache", "kvtransfer:cpu", "demo", *options
    )
    assert re.search(r"transport +local", printed) and re.search(r"tokens +[1-9]\d* of", printed)


@pytest.mark.skipif("cuda" not in IMAGES, reason="IMAGES does not name cuda")
def test_the_cuda_image_moves_kv_over_ucx_and_has_every_backends_client(project):
    """With torch for the CPU, and so with UCX on shared memory."""
    import_tree("python:gpu", "base-gpu")
    build_target(project.folder, "cuda", PYTHON_IMAGE="python:gpu")
    run = "run", "--rm", "--read-only", "--tmpfs=/tmp", "--volume=kvtransfer_cache:/cache"
    demo = "demo", "--model=/cache/model", "--max-tokens=4", "--prompt=Why?"
    printed = docker(*run, "--env=KVTRANSFER_TRANSPORT=ucx", "kvtransfer:cuda", *demo)
    assert re.search(r"transport +ucx", printed)
    script = "import mooncake.store, nixl_cu13, opentelemetry.sdk, valkey; print('all')"
    assert docker(*run, "--entrypoint=python", "kvtransfer:cuda", "-c", script).endswith("all")
