"""How vLLM workers are found, chosen and replaced."""

import asyncio
import shutil
import ssl
from types import SimpleNamespace

import pytest
from aiohttp import web

from kvtransfer import Trust
from kvtransfer.errors import ConfigError
from kvtransfer_services.router.backends.servers.client import ServerClient
from kvtransfer_services.router.fleet.discovery import Target
from kvtransfer_services.router.settings import RouterSettings
from tests.certificates import Authority
from tests.cluster import reserved_port
from tests.router.conftest import Stage
from tests.router.fake_vllm import WORDS, events
from tests.router.requests import begin, chunks, read
from tests.waiting import wait_until

TEXT = "".join(WORDS)
PREFIX = "a system prompt that many requests share. " * 8
FAILURES = {
    "status": lambda body: web.Response(status=500, text="10.1.2.3 failed"),
    "event": lambda body: [{"error": {"message": "10.1.2.3 failed", "code": 500}}],
    "abort": lambda body: [{"choices": [{"text": "", "finish_reason": "abort"}]}],
    "garbage": lambda body: web.Response(text="<html>10.1.2.3"),
}


@pytest.mark.parametrize(
    ("listed", "shown", "watched"),
    [
        ("http://a.b:8100/v1/", "http://a.b:8100", "a.b:14579"),
        ("https://a.b?kv_port=7", "https://a.b:443?kv_port=7", "a.b:7"),
        ("http://[::1]:1/?kv_port=7", "http://[::1]:1?kv_port=7", "[::1]:7"),
        ("http://[::1]", "http://[::1]:80", "[::1]:14579"),
    ],
)
def test_a_url_names_two_ports(listed, shown, watched):
    assert (str(target := Target.parse(listed)), str(target.watched)) == (shown, watched)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prefill": ["b:1"]}, "b:1 is an embedded worker"),
        ({"prefill": ["http://a:2"]}, "the same kv_port"),
        ({"prefill": ["http://b:1?kvport=2"]}, r"\?kv_port=N"),
        ({"prefill": ["http://user:secret@b:1"]}, "^(?!.*secret).*URL is"),
        ({"prefill": ["grpc://b:1"]}, "URL is"),
        ({"store": "s:1", "via_store": True}, "--via-store is for embedded"),
        ({"trust": Trust(tls_name="a")}, "write https://"),
    ],
)
def test_a_list_that_cannot_work_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        RouterSettings(model="m", decode=["http://a:1"], **settings)


def test_the_router_needs_no_tokenizer(stage, model, tmp_path):
    shutil.copy(f"{model}/config.json", tmp_path)
    router = stage.router(stage.vllm("decode"), model=str(tmp_path))
    assert router.complete("a")["choices"][0]["text"] == TEXT


def test_the_router_serves_a_checkpoint_in_mistrals_format(tmp_path):
    (tmp_path / "params.json").write_text('{"dim": 64, "n_layers": 2, "n_heads": 4}')
    with Stage(str(tmp_path)) as stage:
        router = stage.router(stage.vllm("prefill"), stage.vllm("decode"))
        assert router.complete("a")["kv_transfer"]["route"] == "disaggregated"


@pytest.mark.parametrize("allow_lossy", [False, True])
def test_ranks_may_differ_and_a_dtype_only_if_that_was_asked_for(stage, allow_lossy, caplog):
    prefill = stage.vllm("prefill", tp=3, says="both")
    decode = stage.vllm("decode", dtype="float16", says="both", allow_lossy=allow_lossy)
    router = stage.router(prefill, decode)
    assert router.http.get("/ready").status_code == (200 if allow_lossy else 503)
    assert ("bfloat16 at the source and float16" in caplog.text) != allow_lossy
    route = router.complete("a")["kv_transfer"]["route"]
    assert route == ("disaggregated" if allow_lossy else "local")


def test_a_worker_is_ready_only_once_its_api_answers_too(stage):
    worker = stage.vllm("decode")
    worker.frozen = True
    router = stage.router(worker, peer_timeout=1)
    assert "did not answer" in router.workers()[0]["reason"]
    worker.frozen = False
    wait_until(lambda: router.states() == ["ready"])
    worker.status.close()
    wait_until(lambda: "kv_port" in (router.workers()[0]["reason"] or ""))


def test_https_workers_are_found_by_the_name_in_their_certificate(
    stage, records, tmp_path, monkeypatch
):
    authority = Authority(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", authority.ca)
    port, kv_port = (stage.enter_context(reserved_port()) for _ in range(2))
    records[:], workers = ["127.0.0.1", "127.0.0.2"], []
    for host, name in zip(records, ["workers.test", "other.test"], strict=True):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*authority.issue(name))
        workers.append(stage.vllm("decode", host=host, port=port, kv_port=kv_port, tls=tls))
    router = stage.router(decode=[f"https://workers.test:{port}?kv_port={kv_port}"])
    wait_until(lambda: router.states() == ["ready", "unreachable"])
    assert "certificate" in router.workers()[1]["reason"]
    assert router.complete("a")["choices"][0]["text"] == TEXT
    assert workers[0].headers[0]["Host"] == f"workers.test:{port}"


def test_a_cluster_with_mutual_tls_covers_both_ports(stage, tmp_path):
    member = Authority(tmp_path).member()
    trust = Trust("token", tls_mutual=True, **member)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=member["tls_ca"])
    tls.load_cert_chain(member["tls_cert"], member["tls_key"])
    tls.verify_mode = ssl.CERT_REQUIRED
    workers = [stage.vllm(role, tls=tls, trust=trust) for role in ("prefill", "decode")]
    answer = stage.router(*workers, trust=trust).complete("a")
    assert answer["kv_transfer"]["route"] == "disaggregated"
    assert "token" not in str(workers[1].headers)


def test_cache_events_draw_a_prompt_to_its_worker(stage):
    plain, tuned, decode = map(stage.vllm, ["prefill", "prefill", "decode"])
    router = stage.router(plain, tuned, decode, min_remote_tokens=32)
    plain.cache(PREFIX)
    tuned.cache(PREFIX, lora_name="sql")
    wait_until(lambda: all(worker["indexed_blocks"] for worker in router.workers("prefill")))
    for model in ("served", "served", "sql", "sql", "sql"):
        router.complete(PREFIX + "?", model=model)
    assert [len(plain.bodies), len(tuned.bodies)] == [2, 3]

    decode.cache(PREFIX)
    wait_until(lambda: router.total("decode", "indexed_blocks"))
    assert router.complete(PREFIX + "?")["kv_transfer"]["route"] == "local"
    assert router.complete(PREFIX, cache_salt="s")["kv_transfer"]["route"] == "disaggregated"


def test_admission_counts_each_request_once_whoever_sent_it(stage):
    worker = stage.vllm("decode", max_requests=3)
    router, worker.hang_after = stage.router(worker, max_queued=1), 0
    theirs = SimpleNamespace(request_id="x", num_prompt_tokens=1, num_output_tokens=0)
    worker.status.on_request(theirs, "another/1", prefills=False)
    for ours in (1, 2):
        pending = stage.enter_context(begin(router))
        wait_until(lambda: len(worker.running) == ours)  # noqa: B023
        worker.cache(str(ours) * 16)  # Once this is known, so is the load.
        wait_until(lambda: router.total("decode", "indexed_blocks") == ours)  # noqa: B023
    stage.enter_context(begin(router))
    wait_until(lambda: router.metric("queued_prompts") == 1)
    assert router.http.post("/v1/completions", json={"prompt": "a"}).status_code == 429
    worker.status.on_finish(theirs)
    wait_until(lambda: len(worker.running) == 3)
    worker.hang_after = None
    assert read(pending)["choices"][0]["text"] == TEXT


@pytest.mark.parametrize("fault", ["killed", "frozen"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_that_is_lost_before_the_first_byte_is_replaced(stage, role, fault):
    doomed, *others = map(stage.vllm, [role, "prefill", "decode"])
    router, doomed.hang_after = stage.router(doomed, *others, peer_timeout=2), 0
    doomed.queued = True
    with begin(router, stream=True) as pending:
        wait_until(lambda: doomed.running)
        doomed.kill() if fault == "killed" else setattr(doomed, "frozen", True)
        answer = list(chunks(pending))
    assert "".join(chunk["choices"][0]["text"] for chunk in answer) == TEXT
    assert router.metric("failovers_total", role=role) >= 1
    wait_until(lambda: not any(worker.leases for worker in others))


def test_a_slow_prefill_is_waited_for(stage):
    prefill, decode, dead = map(stage.vllm, ["prefill", "decode", "decode"])
    router, prefill.queued = stage.router(prefill, decode, dead, peer_timeout=2), True
    with begin(router) as pending:
        wait_until(lambda: prefill.running)
        for frozen, state in [(True, "unreachable"), (False, "ready")] * 2:  # Longer than that.
            dead.frozen = frozen
            wait_until(lambda: router.states()[2] == state)  # noqa: B023
        prefill.queued = False
        assert read(pending)["kv_transfer"]["route"] == "disaggregated"
    assert len(prefill.bodies) == 1


def test_each_way_of_failing_moves_a_request_and_shows_no_address(stage):
    failing, spare = stage.vllm("decode"), stage.vllm("decode")
    router, alone = stage.router(failing, spare, policy="round-robin"), stage.router(failing)
    for count, failing.instead in enumerate(FAILURES.values(), 1):
        with begin(router, stream=True) as pending:
            assert len(list(chunks(pending))) == len(WORDS)
        assert router.metric("failovers_total", role="decode") == count
    refused = alone.http.post("/v1/completions", json={"prompt": "a"})
    assert (refused.status_code, "10.1.2.3" in refused.text) == (503, False)


@pytest.mark.parametrize("fault", ["killed", "event", "abort"])
def test_a_stream_that_has_begun_ends_with_an_error_and_is_not_repeated(stage, fault):
    doomed, spare = stage.vllm("decode"), stage.vllm("decode")
    router, doomed.hang_after = stage.router(doomed, spare), 1
    if fault in FAILURES:
        doomed.instead = lambda body: [next(events(body)), *FAILURES[fault](body)]
    with begin(router, stream=True) as pending:
        stream = chunks(pending)
        assert next(stream)["choices"][0]["text"] == WORDS[0]
        doomed.kill() if fault == "killed" else setattr(doomed, "hang_after", None)
        [last] = stream
    assert last["error"]["type"] == "server_error"
    assert not any(host in str(last) for host in ("127.0.0.1", "10.1.2.3"))
    assert not spare.bodies


@pytest.mark.parametrize("sign", ["another page", "progress"])
def test_a_worker_whose_health_check_is_slow_keeps_its_requests(stage, sign):
    slow, clock = stage.vllm("decode"), stage.vllm("prefill")
    router, slow.hang_after = stage.router(slow, clock, peer_timeout=1), 0
    with begin(router) as pending:
        [request] = wait_until(lambda: list(slow.running.values()))
        slow.slow, slow.frozen = ["/health"], sign == "progress"

        def is_clock(state):
            request.num_computed_tokens += slow.frozen
            return router.workers("prefill")[0]["state"] == state

        for clock.frozen, state in [(True, "unreachable"), (False, "ready")] * 3:
            wait_until(lambda: is_clock(state))  # noqa: B023
        assert router.workers("decode")[0]["state"] == ("unreachable" if slow.frozen else "ready")
        slow.hang_after = None
        assert read(pending)["choices"][0]["text"] == TEXT
    assert len(slow.bodies) == 1


def test_an_api_that_thaws_while_its_engine_is_asked_is_not_left_silent(stage, monkeypatch):
    worker, progress, asked = stage.vllm("decode"), ServerClient._progress, []

    async def thawing(client, calls):
        asked.append(client)
        if len(asked) == 2:
            reads, worker.frozen, worker.hang_after = client._reads, False, None
            await asyncio.to_thread(wait_until, lambda: client._reads > reads)
        return await progress(client, calls)

    monkeypatch.setattr(ServerClient, "_progress", thawing)
    router, worker.hang_after = stage.router(worker, peer_timeout=1), 0
    with begin(router) as pending:
        wait_until(lambda: worker.running)
        worker.frozen = True
        assert read(pending)["choices"][0]["text"] == TEXT
    assert router.complete("a")["choices"]
    wait_until(lambda: not asked[0]._is_silent)


def test_the_engines_behind_one_url_are_watched_and_addressed_one_by_one(stage):
    api, second = stage.vllm("prefill"), stage.vllm("prefill")
    api.engines, api.slow = [api, second], ["/metrics"]
    router = stage.router(api, stage.vllm("decode"), peer_timeout=2)
    api.slow = ()
    wait_until(lambda: router.states() == ["ready"] * 3)
    for engine, text in [(api, PREFIX), (second, PREFIX.upper())]:
        engine.cache(text)
    wait_until(lambda: all(worker["indexed_blocks"] for worker in router.workers("prefill")))
    for text in (PREFIX.upper(), PREFIX, PREFIX.upper()):
        assert router.complete(text + "?")["kv_transfer"]["route"] == "disaggregated"
    ranks = [[each["X-data-parallel-rank"] for each in engine.headers] for engine in api.engines]
    assert ranks == [["0"], ["1", "1"]]


def test_each_ranks_kv_port_is_found_behind_one_name(stage, records):
    records[:], port = ["127.0.0.1", "127.0.0.2"], stage.enter_context(reserved_port())
    ranks = [stage.vllm("decode", host=host, port=port) for host in records]
    for rank in ranks:
        rank.engines = [rank]
    listed = f"http://workers.test:{port}?kv_port={ranks[0].status.port}"
    router = stage.router(decode=[listed], policy="round-robin")
    wait_until(lambda: router.states() == ["ready"] * 2)
    assert all(router.complete("a") for _ in ranks)
    assert [["X-data-parallel-rank" in h for h in rank.headers] for rank in ranks] == [[False]] * 2


def test_engines_on_other_nodes_need_their_hosts(caplog):
    line = 'vllm:kvtransfer_kv_port{{model_name="m",node="{0}",rank="{0}"}} {1}.0\n'
    metrics = line.format(0, 14579) + line.format(1, 14582)
    engines = Target.parse("http://a:1?node=b").engines(metrics)
    assert [(str(each.watched), each.rank) for each in engines] == [("a:14579", 0), ("b:14582", 1)]
    assert (Target.parse("http://a:1").engines(metrics), "&node=HOST" in caplog.text) == ([], True)
