"""docker-compose.yml, as Compose reads it, run without Docker."""

import shutil

import pytest

from tests.checkpoints import random_prompt, reference_tokens
from tests.cluster import START_SECONDS, Router
from tests.deploy.manifests import STACKS, compose
from tests.deploy.project import Project, await_health
from tests.load import Load
from tests.waiting import wait_until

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


def test_it_starts_in_any_order_serves_and_scales_under_load(runtime, model, talks):
    shutil.copytree(model, runtime.volume("cache") / "model")
    project = Project(runtime)
    token = project.make_token()
    assert len(token) == 64
    assert project.make_token() == token

    # Each daemon before those that it needs.
    front = project.start("router")
    front.wait_for("waiting for .*prefill")
    assert not front.healthy()
    workers = [project.start("decode"), project.start("prefill")]
    await_health(*workers, front)
    for worker in workers:
        worker.wait_for("waiting for the store store:7100")
        # A quarter of 64 MiB, less the weights; and one and a half cores.
        assert "(16 MiB of float32); max_model_len is 1024; threads: 1" in worker.output
    await_health(store := project.start("store"))
    assert "the memory tier takes 128 MiB" in store.output

    router = Router(f"http://{front.host.address}:8000", token)
    prompt, sent = random_prompt(600), workers[1].host.sent()
    answer = router.complete(prompt, max_tokens=8, ignore_eos=True)
    assert answer["choices"][0]["token_ids"] == reference_tokens(model, prompt, 8)
    moved = answer["kv_transfer"]
    assert (moved["route"], moved["transport"], moved["tokens"]) == ("disaggregated", "zmq", 599)
    assert workers[1].host.sent() - sent >= moved["bytes"]

    def served_by(containers):
        """Whether just these are ready, and each has had requests."""
        load.check()
        rows = {row["address"]: row for row in router.workers()}
        return rows.keys() == {f"{each.host.address}:7100" for each in containers} and all(
            row["state"] == "ready" and row["requests_total"] > 5 for row in rows.values()
        )

    def saved():
        return sum(row["store"]["saved_tokens"] for row in router.workers("prefill"))

    with Load([router], talks).running(clients=6) as load:
        wait_until(saved, every=0.25)
        more = [project.start(role) for role in ("decode", "prefill", "decode")]
        wait_until(lambda: served_by(workers + more), START_SECONDS, every=0.25)
        for leaving in (*workers, more.pop()):
            leaving.stop()
            load.await_answers(10)
        wait_until(lambda: served_by(more), every=0.25)

        # A new container has a new address, and the old one's volume.
        store.stop()
        await_health(store := project.start("store"))
        assert int(store.wait_for(r"/store holds (\d+) entries")[1]) > 0
        before = saved()
        wait_until(lambda: saved() > before, every=0.25)
    load.check()
    assert load.counts["disaggregated"] == load.counts["disaggregated over zmq"] > 50
    assert not load.counts["recomputed"]
    router.wait_until_idle()
    for container in (front, *more, store):
        container.stop()
