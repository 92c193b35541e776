"""Two ranks on one side and one on the other, for a model with windows, under a cluster token."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtransfer import WorkerClient
from kvtransfer.errors import UnauthenticatedError
from tests.checkpoints import random_prompt, reference_tokens, retrained
from tests.sglang.instances import (
    CHUNK,
    GREEDY,
    Instance,
    both_legs,
    check_answer,
    routed,
    tokens_of,
)
from tests.sglang.models import WINDOW, write_windowed
from tests.vllm.instances import started

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]

TOKEN = "a-secret-of-the-cluster"
ROW_BYTES = 2 * 2 * 2 * 32 * 4
"""A token's K and V in the two layers of either kind."""
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}


@pytest.fixture(scope="module", params=["prefill", "decode"], ids="two ranks on {}".format)
def pair(request, tmp_path_factory):
    model = write_windowed(tmp_path_factory.mktemp("windowed"))

    def instance(role, *options):
        tp, env = (2, TWO_RANKS) if role == request.param else (1, {})
        exact = "--dtype", "float32", "--tp-size", tp
        admin = "--admin-api-key", "admin"
        instance = Instance(model, role, *exact, *admin, *options, env=env, token=TOKEN)
        instance.http.headers["Authorization"] = "Bearer admin"
        return instance

    prefill = instance("prefill", "--chunked-prefill-size", CHUNK)
    with started(prefill, instance("decode", "--page-size", 16)) as pair:
        yield pair


def test_only_the_window_moves_and_the_answer_is_transformers(pair):
    prompts = [random_prompt(length) for length in (5, WINDOW - 1, WINDOW, 64, 65, 200, 300)]
    with routed(*pair, token=TOKEN) as router, ThreadPoolExecutor(4) as clients:
        answers = list(clients.map(lambda prompt: router.complete(prompt, **GREEDY), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = check_answer(pair[0].model, prompt, answer)
        assert answer["kv_transfer"]["bytes"] == (tokens + min(tokens, WINDOW - 1)) * ROW_BYTES
    for instance in pair:
        instance.wait_idle()


def test_a_refused_room_frees_every_rank(pair):
    (prefill, decode), room = pair, pair[0].room()
    with ThreadPoolExecutor(1) as client:
        client.submit(prefill.generate, random_prompt(50, "owner"), **room)
        assert decode.generate(random_prompt(50, "guest"), **room).status_code == 500
    for instance in pair:
        instance.wait_idle()


def test_the_bootstrap_port_needs_the_token(pair):
    with (
        WorkerClient(f"127.0.0.1:{pair[0].kv_port}") as client,
        pytest.raises(UnauthenticatedError),
    ):
        client.describe()


def test_no_kv_crosses_an_update_of_the_weights(pair, tmp_path):
    (prefill, decode), prompt = pair, random_prompt(70, "updated")
    new = retrained(prefill.model, tmp_path, rows=prompt)
    assert tokens_of(both_legs(*pair, prompt)) != reference_tokens(new, prompt, 12)

    def update(instance, **named):
        instance.wait_idle()
        body = {"model_path": new} | named
        assert instance.http.post("/update_weights_from_disk", json=body).json()["success"]

    update(decode)
    assert "have no name" in decode.generate(prompt, **prefill.room()).text
    update(decode, weight_version="step-1")
    response = both_legs(*pair, prompt)
    assert response.status_code == 500 and "step-1" in response.text
    update(prefill, weight_version="step-1")
    assert tokens_of(both_legs(*pair, prompt)) == reference_tokens(new, prompt, 12)
