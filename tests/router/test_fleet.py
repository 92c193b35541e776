from kvtransfer.layout import Checkpoint
from tests.cluster import reserved_port
from tests.router.fakes import MAX_MODEL_LEN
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
            "model": Checkpoint.open(model).fingerprint,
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
    stale = f"{Checkpoint.open(model).fingerprint}-older"
    unfit = {
        f"its model is {stale}": stage.worker("decode", fingerprint=stale),
        "its role is prefill": stage.worker("prefill"),
        "KVTRANSFER_TOKEN": stage.worker("decode", token="another"),
    }
    fit = stage.worker("decode", token="ours")
    router = stage.router(decode=[w.address for w in (*unfit.values(), fit)], token="ours")
    for _ in range(4):
        router.complete("a")
    assert len(fit.requests) == 4
    assert router.states() == ["incompatible", "incompatible", "unreachable", "ready"]
    for reason, worker in zip(unfit, router.workers(), strict=False):
        assert reason in worker["reason"]

    fit.server.stop()
    wait_until(lambda: router.states()[-1] == "unreachable")
    assert router.states()[0] == "incompatible"
