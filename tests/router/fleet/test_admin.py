"""An operator changes the fleet of a running router."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtransfer import Trust
from tests.cluster import reserved_port
from tests.router.fake_vllm import WORDS
from tests.router.requests import begin, read
from tests.waiting import wait_until

TRUST = Trust("cluster-token")


def change(router, action, address, token="cluster-token", **more):
    headers = {"Authorization": f"Bearer {token}"}
    return router.http.post(f"/workers/{action}", json={"address": address} | more, headers=headers)


def test_no_request_is_lost_while_workers_come_go_and_change_roles(stage):
    a, b, c = workers = [stage.vllm(r, says="both", trust=TRUST) for r in ("prefill", "decode", "")]
    router, stop = stage.router(a, b, trust=TRUST, policy="round-robin"), threading.Event()

    def load():
        while not stop.is_set():
            assert router.complete("a")["choices"][0]["text"] == "".join(WORDS)

    def expect(*roles):
        """Wait until new requests use each worker in that role alone."""

        def has_settled():
            seen = [len(each.bodies) for each in workers]
            wait_until(lambda: sum(len(each.bodies) for each in workers) > sum(seen) + 40)
            recent = (each.bodies[start:] for each, start in zip(workers, seen, strict=True))
            legs = [{"P" if is_prefill(body) else "D" for body in each} for each in recent]
            return ["".join(each) for each in legs] == list(roles)

        wait_until(has_settled)

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load) for _ in range(4)]
        try:
            for action, worker, role, then in [
                ("add", c, {"role": "decode"}, ("P", "D", "D")),
                ("role", b, {"role": "prefill"}, ("P", "P", "D")),
                ("role", a, {"role": "decode"}, ("D", "P", "D")),
                ("drain", c, {}, ("D", "P", "")),
                ("add", c, {"role": "decode"}, ("D", "P", "D")),
                ("remove", a, {}, ("", "P", "D")),
            ]:
                answer = change(router, action, worker.address, **role)
                assert answer.json() == {"workers": [worker.address]}
                expect(*then)
        finally:
            stop.set()
        for each in clients:
            each.result()
    wait_until(lambda: [each["address"] for each in router.workers()] == [b.address, c.address])
    assert router.metric("failovers_total") == 0


def run(*arguments):
    command = [sys.executable, "-m", "kvtransfer_services", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def is_prefill(body):
    return body["kv_transfer_params"].get("do_remote_decode")


def test_the_command_waits_for_a_removed_workers_requests(stage, tmp_path):
    old, new = (stage.worker("decode", token="cluster-token") for _ in range(2))
    router, old.hang_after = stage.router(old, trust=TRUST), 0
    (token := tmp_path / "token").write_text("cluster-token\n")
    options = "--router", router.url, "--token-file", str(token)
    with begin(router) as pending, ThreadPoolExecutor() as pool:
        wait_until(lambda: old.calls)
        assert run("workers", "add", "decode", new.address, *options).stdout == (
            f"{new.address}: decode\n"
        )
        removing = pool.submit(run, "workers", "remove", old.address, "--wait", *options)
        wait_until(lambda: router.states() == ["draining", "ready"])
        assert router.complete("a")["choices"]
        assert (len(new.requests), removing.done()) == (1, False)
        old.go_on()
        assert read(pending)["choices"][0]["text"] == "one two three"
        assert removing.result().stdout == f"{old.address}: idle\n"
    refused = run("workers", "role", "prefill", new.address, *options)
    assert (refused.returncode, "takes both roles" in refused.stderr) == (2, True)


def test_the_command_removes_a_name_without_workers_and_refuses_an_unknown_one(
    stage, records, tmp_path
):
    port, _ = stage.serve(decode=["workers.test:7000"], trust=TRUST)
    (token := tmp_path / "token").write_text("cluster-token\n")
    options = "--wait", "--router", f"http://127.0.0.1:{port}", "--token-file", str(token)
    removed, again = (run("workers", "remove", "workers.test:7000", *options) for _ in range(2))
    assert (removed.stdout, again.returncode) == ("workers.test:7000: idle\n", 2)


def test_one_engine_behind_a_url_is_drained_alone(stage):
    api, second = (stage.vllm("decode", trust=TRUST) for _ in range(2))
    api.engines = [api, second]
    router = stage.router(api, trust=TRUST)
    wait_until(lambda: router.states() == ["ready"] * 2)
    for action, address, role, states in [
        ("drain", first := router.workers()[0]["address"], {}, ["draining", "ready"]),
        ("add", first, {"role": "decode"}, ["ready"] * 2),
        ("drain", api.address, {}, ["draining"] * 2),
    ]:
        assert change(router, action, address, **role).is_success
        assert router.states() == states


def test_a_removed_worker_stays_out_although_its_name_still_has_it(stage, records):
    records[:], port = ["127.0.0.1", "127.0.0.2"], stage.enter_context(reserved_port())
    first, _ = (stage.worker("decode", host=h, port=port, token="cluster-token") for h in records)
    router = stage.router(decode=[f"workers.test:{port}"], trust=TRUST)
    wait_until(lambda: router.states() == ["ready"] * 2)
    change(router, "remove", first.address)
    records.append("127.0.0.3")
    wait_until(lambda: router.states() == ["ready", "unreachable"])
    assert change(router, "add", first.address, role="decode").status_code == 200
    wait_until(lambda: router.states().count("ready") == 2)


@pytest.mark.parametrize(
    ("action", "address", "more", "status", "words"),
    [
        ("drain", "a:1", {"token": "key"}, 401, "cluster token"),
        ("drain", "127.0.0.1:1", {}, 400, "no worker has that address"),
        ("add", "http://127.0.0.1:1", {"role": "decode"}, 400, "only an embedded"),
        ("add", "127.0.0.1:1", {"role": "store"}, 400, "role"),
        ("add", "no port", {"role": "decode"}, 400, "host:port"),
    ],
)
def test_a_wrong_change_is_refused(stage, action, address, more, status, words):
    router = stage.router(stage.worker("decode", token="cluster-token"), trust=TRUST, api_key="key")
    response = change(router, action, address, **more)
    assert (response.status_code, router.states()) == (status, ["ready"])
    assert words in response.json()["error"]["message"]


def test_without_a_cluster_token_nobody_changes_the_fleet(router, decode):
    assert change(router, "drain", decode.address).status_code == 403
