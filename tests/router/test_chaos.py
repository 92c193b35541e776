"""What the faults of tests/chaos cannot show: long streams over `local`, and one fault at a time.

No client may see an error, and every answer must be transformers' in float32.
"""

import itertools
import random
import shutil
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from uuid import uuid4

import pytest

from tests.checkpoints import random_prompt, reference_tokens
from tests.cluster import START_SECONDS, Cluster, Program, Router, reserved_port
from tests.router.openai.test_openapi import fuzz
from tests.router.requests import begin, chunks, tokens_of
from tests.waiting import wait_until

pytestmark = pytest.mark.chaos

CLIENTS = 6
NEW_TOKENS = 250
PROMPTS = [random_prompt(length) for length in range(200, 800, 75)]


@pytest.fixture(scope="module")
def model(llama):
    """This suite has no network from which to fetch the other router tests' tokenizer."""
    return llama


@pytest.fixture(scope="module")
def cluster(llama):
    options = ["--device", "cpu", "--threads", 1, "--num-blocks", 512]
    options += ["--max-num-batched-tokens", 16]  # So that prefill is seldom idle.
    pair = [[], ["--transport", "zmq"]]
    with Cluster(llama, options=options, prefill=pair, decode=pair) as cluster:
        yield cluster


@cache
def expected(llama):
    return [reference_tokens(llama, prompt, NEW_TOKENS) for prompt in PROMPTS]


@contextmanager
def load(routers, llama):
    """Gives the count of answers by route. Leaving the block raises what any client met."""
    routes, stop, answers = Counter(), threading.Event(), expected(llama)

    def client(router, draw):
        fields = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
        while not stop.is_set():
            at, salt = draw.randrange(len(PROMPTS)), draw.choice(["", uuid4().hex, uuid4().hex])
            with begin(router, prompt=PROMPTS[at], cache_salt=salt, **fields) as pending:
                answer = list(chunks(pending))
            assert answer and "error" not in answer[-1], answer[-1:]
            assert tokens_of(answer) == answers[at]
            routes[answer[-1]["kv_transfer"]["route"]] += 1

    with ThreadPoolExecutor(CLIENTS) as pool:
        turns = itertools.cycle(routers)
        clients = [pool.submit(client, next(turns), random.Random(n)) for n in range(CLIENTS)]
        try:
            yield routes
        finally:
            stop.set()
            for each in clients:
                each.result()
    print(dict(routes))


def await_answers(routes, count=CLIENTS):
    goal = routes.total() + count
    wait_until(lambda: routes.total() >= goal, START_SECONDS)


def await_fresh_work(cluster, role):
    """Until the role's first worker is in the middle of a prompt, or has just begun an answer."""
    before = cluster.workers(role)[0]["prompt_tokens_computed"]
    wait_until(
        lambda: (
            (now := cluster.workers(role)[0])["prompt_tokens_computed"] > before
            and now["blocks_in_use"]
        ),
        START_SECONDS,
    )


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("fault", ["kill", "drain"])
def test_no_client_notices(cluster, llama, role, fault):
    victim = cluster.programs[role][0]
    with load([cluster], llama) as routes:
        await_answers(routes)
        await_fresh_work(cluster, role)
        victim.process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        assert victim.finish() == (-signal.SIGKILL if fault == "kill" else 0)
        assert "Traceback" not in victim.output
        await_answers(routes)
        cluster.restart(role)
        cluster.wait_until_ready()
        await_fresh_work(cluster, role)
        await_answers(routes)
    if fault == "drain":
        assert set(routes) == {"disaggregated"}
    elif role == "decode":
        assert routes["recomputed"]
    cluster.wait_until_idle()
    assert "Traceback" not in cluster.programs["router"][0].output


def test_decode_serves_alone_and_two_routers_share_the_fleet(cluster, llama, opened):
    port = opened(reserved_port())
    second = opened(Program(*cluster.programs["router"][0].arguments, "--port", port))
    opened(closing((other := Router(f"http://127.0.0.1:{port}")).http))
    wait_until(lambda: other.states() == ["ready"] * 4, START_SECONDS)
    with load([cluster, other], llama) as routes:
        await_answers(routes)
        for program in cluster.programs["prefill"]:
            program.process.kill()
        wait_until(lambda: routes["local"] >= CLIENTS, START_SECONDS)
        for index in range(2):
            cluster.restart("prefill", index)
        cluster.wait_until_ready()
    assert all(each.metric("handoffs_total", route="local") for each in (cluster, other))

    fields = {"max_tokens": 700, "temperature": 0, "ignore_eos": True, "stream": True}
    with begin(other, prompt=PROMPTS[0], **fields) as pending:
        first = next(stream := chunks(pending))
        second.process.terminate()
        assert tokens_of([first, *stream]) == reference_tokens(llama, PROMPTS[0], 700)
    assert second.finish() == 0
    cluster.wait_until_idle()


@pytest.mark.filterwarnings("ignore")
def test_schemathesis_finds_no_server_error_on_real_workers(cluster):
    assert fuzz(cluster, 200) >= {200, 400, 404}
    assert cluster.states() == ["ready"] * 4
    cluster.wait_until_idle()


def test_a_name_is_followed_through_the_system_resolver(stage, model, tmp_path, opened):
    """The router gets a hosts file of its own, in a mount namespace."""
    (hosts := tmp_path / "hosts").write_text("127.0.0.2 workers.test\n::1 workers.test\n")
    mount = f'mount --bind {hosts} /etc/hosts && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, "sh"]
    assert shutil.which("unshare"), "this test needs util-linux"
    assert not subprocess.call([*prefix, "true"]), "this test needs root or user namespaces"
    port = opened(reserved_port())
    workers = [
        stage.worker("decode", host=at, port=port) for at in ("127.0.0.2", "::1", "127.0.0.3")
    ]
    arguments = ["router", "--model", model, "--port", 0, "--decode", f"workers.test:{port}"]
    program = opened(Program(*arguments, prefix=prefix))
    opened(closing((router := Router(program.wait_for(r"serving on (\S+)\n")[1])).http))
    wait_until(lambda: router.states() == ["ready"] * 2)
    for _ in range(2):
        router.complete("a")
    with hosts.open("r+") as file:  # In place, so that the name never fails to resolve.
        file.write("127.0.0.3")
    wait_until(lambda: [w["address"] for w in router.workers()] == [w.address for w in workers[1:]])
    wait_until(lambda: router.states() == ["ready"] * 2)
    for _ in range(2):
        router.complete("a")
    assert [len(worker.requests) for worker in workers] == [1, 2, 1]
