from kvtransfer import Trust
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer_services.router import daemon
from kvtransfer_services.router.fleet.index import PrefixIndex
from tests.cluster import reserved_port
from tests.router.fakes import MAX_MODEL_LEN
from tests.router.requests import begin, read
from tests.waiting import wait_until


def is_ready(router):
    return router.http.get("/ready").status_code == 200


def test_the_cluster_shows_current_counters(router, decode, model):
    router.complete("a")
    router.wait_until_idle()
    assert router.workers("decode") == [
        {
            "address": decode.address,
            "role": "decode",
            "state": "ready",
            "reason": None,
            "calls": 0,
            "engine": "embedded",
            "requests": 0,
            "fingerprint": Checkpoint.open(model).fingerprint,
            "indexed_blocks": 0,
            "max_model_len": MAX_MODEL_LEN,
            "blocks_total": 16,
            "blocks_in_use": 0,
            "leases": 0,
            "requests_total": 1,
            "prompt_tokens_computed": 0,
            "tokens_pulled": 0,
            "pull_failures": {"lease_expired": 3},
            "fallbacks": {},
            "store": {},
        }
    ]


def test_workers_may_start_late_stop_and_return(stage):
    first, second = (stage.enter_context(reserved_port()) for _ in range(2))
    router = stage.router(prefill=[f"127.0.0.1:{first}"], decode=[f"127.0.0.1:{second}"])
    assert router.http.get("/health").status_code == 200
    assert router.http.get("/ready").json()["waiting_for"] == ["decode", "prefill"]
    assert router.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503

    decode = stage.worker("decode", port=second)
    wait_until(lambda: router.states() == ["unreachable", "ready"])
    assert not is_ready(router)
    prefill = stage.worker("prefill", port=first)
    wait_until(lambda: is_ready(router))

    prefill.server.stop()
    wait_until(lambda: router.states() == ["unreachable", "ready"])
    assert is_ready(router)
    assert router.complete("a")["kv_transfer"]["route"] == "local"
    stage.worker("prefill", port=first)
    wait_until(lambda: router.states() == ["ready", "ready"])
    assert router.complete("a")["kv_transfer"]["route"] == "disaggregated"

    decode.server.stop()
    wait_until(lambda: not is_ready(router))


def test_a_worker_that_does_not_fit_gets_no_traffic_and_the_cluster_says_why(stage, model):
    stale = "llama/another-config@1"
    unfit = {
        f"its model is {stale}": stage.worker("decode", fingerprint=stale),
        "its role is prefill": stage.worker("prefill"),
        "KVTRANSFER_TOKEN": stage.worker("decode", token="another"),
    }
    fit = stage.worker("decode", token="ours")
    router = stage.router(decode=[w.address for w in (*unfit.values(), fit)], trust=Trust("ours"))
    for _ in range(4):
        router.complete("a")
    assert len(fit.requests) == 4
    assert router.states() == ["incompatible", "incompatible", "unreachable", "ready"]
    for reason, worker in zip(unfit, router.workers(), strict=False):
        assert reason in worker["reason"]

    fit.server.stop()
    wait_until(lambda: router.states()[-1] == "unreachable")
    assert router.states()[0] == "incompatible"


def test_a_dtype_that_cannot_be_pulled_is_named_before_any_traffic(stage):
    prefill, fit = stage.worker("prefill", dtype="float32"), stage.worker("decode", dtype="float32")
    unfit = stage.worker("decode", dtype="float16")
    router = stage.router(prefill, unfit, fit)
    assert router.states() == ["ready", "incompatible", "ready"]
    assert "float32 at the source and float16" in router.workers()[1]["reason"]
    assert router.metric("workers", role="decode", state="incompatible") == 1
    for _ in range(2):
        router.complete("a")
    assert not unfit.requests


def test_the_index_follows_reports_and_starts_afresh_after_a_gap(stage):
    worker = stage.worker("decode")
    worker.cache = {1, 2, 3}
    router = stage.router(worker)

    def await_indexed(count):
        wait_until(lambda: router.workers()[0]["indexed_blocks"] == count)

    await_indexed(3)
    worker.report(stored=[4, 5, 6], evicted=[1])
    await_indexed(5)
    worker.cache = {7}
    worker.break_reports()
    await_indexed(1)


def test_a_draining_worker_gets_no_new_request(stage):
    leaving, staying = stage.worker("decode"), stage.worker("decode")
    router = stage.router(leaving, staying)
    leaving.report(draining=True)
    wait_until(lambda: router.states() == ["draining", "ready"])
    for _ in range(2):
        router.complete("a")
    assert not leaving.requests


def listed(router):
    return {worker["address"]: worker["state"] for worker in router.workers()}


def test_workers_join_and_leave_by_their_name(stage, records):
    port = stage.enter_context(reserved_port())
    old, new = (stage.worker("decode", host=host, port=port) for host in ("127.0.0.1", "::1"))
    router = stage.router(decode=[f"workers.test:{port}"])
    wait_until(lambda: "does not resolve" in router.workers()[0]["reason"])
    assert not is_ready(router)

    records[:] = ["127.0.0.1"]
    wait_until(lambda: listed(router) == {old.address: "ready"})
    old.hang_after = 1
    with begin(router) as pending:
        wait_until(lambda: old.calls)
        records[:] = ["::1"]
        wait_until(lambda: listed(router) == {old.address: "draining", new.address: "ready"})
        router.complete("a")
        old.go_on()
        assert read(pending)["choices"][0]["text"] == "one two three"
    assert (len(old.requests), len(new.requests)) == (1, 1)
    wait_until(lambda: listed(router) == {new.address: "ready"})


def test_a_lookup_that_breaks_does_not_end_discovery(stage, records, monkeypatch, caplog):
    port = stage.enter_context(reserved_port())
    worker, records[:] = stage.worker("decode", port=port), ["127.0.0.1"]
    with monkeypatch.context() as patch:
        patch.setattr(daemon, "AsyncWorkerClient", lambda *_, **__: 1 / 0)
        router = stage.router(decode=[f"workers.test:{port}"])
        wait_until(lambda: "could not look for decode workers" in caplog.text)
    wait_until(lambda: listed(router) == {worker.address: "ready"})


def test_workers_that_answer_outlast_their_name(stage, records):
    port = stage.enter_context(reserved_port())
    records[:] = ["127.0.0.1", "127.0.0.2"]
    lasting, dying = (stage.worker("decode", host=host, port=port) for host in records)
    router = stage.router(decode=[f"workers.test:{port}"])
    wait_until(lambda: router.states() == ["ready", "ready"])
    records.clear()
    dying.server.stop()
    wait_until(lambda: listed(router) == {lasting.address: "ready"})


def test_a_worker_with_an_address_in_each_family_counts_once(stage, records):
    port = stage.enter_context(reserved_port())
    records[:] = ["127.0.0.1", "::1"]
    first, _ = (stage.worker("decode", host=host, port=port, incarnation="one") for host in records)
    router = stage.router(decode=[f"workers.test:{port}"])
    wait_until(lambda: router.states() == ["ready", "duplicate"])
    first.server.stop()
    wait_until(lambda: router.states() == ["unreachable", "ready"])


def test_a_report_that_cannot_be_handled_does_not_end_the_watch(stage, monkeypatch):
    worker = stage.worker("decode")
    router = stage.router(worker)
    with monkeypatch.context() as patch:
        patch.setattr(PrefixIndex, "update", None)
        worker.report(stored=[1])
        wait_until(lambda: router.states() == ["unreachable"])
    wait_until(lambda: router.states() == ["ready"])
