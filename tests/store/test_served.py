"""Workers and a router with a store, as processes, against transformers."""

from contextlib import ExitStack, closing
from dataclasses import replace

import psutil
import pytest

from kvtransfer import StoreClient
from kvtransfer.errors import OverloadedError
from tests.checkpoints import random_prompt, reference_tokens, write_checkpoint
from tests.cluster import Cluster, Program, Router
from tests.store.stores import LAYOUT, User, start, tokens
from tests.store.stores import store as store_here
from tests.waiting import wait_until
from tests.worker.cluster import Node, read_answer

OPTIONS = ["--device", "cpu", "--threads", 1, "--num-blocks", 256]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint("deepseek_v3", tmp_path_factory.mktemp("model"))


def ask(router, model, prompt, count=6):
    """The cached tokens and the hand-off, once the answer has proved to be transformers'."""
    answer = router.complete(prompt, max_tokens=count, ignore_eos=True)
    assert answer["choices"][0]["token_ids"] == reference_tokens(model, prompt, count)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["kv_transfer"]


def counted(router, role, name):
    return sum(worker["store"][name] for worker in router.workers(role))


@pytest.mark.thorough
def test_a_restarted_cluster_with_other_block_sizes_computes_no_prefix_again(model, tmp_path):
    prompt = random_prompt(500)
    turn = [*prompt, *reference_tokens(model, prompt, 20), *random_prompt(100, seed=1)]

    def up(block_size):
        options = "--block-size", block_size, "--disk", tmp_path, "--memory", "16MiB", *OPTIONS
        return Program("up", "--model", model, "--port", 0, *options)

    with up(16) as first:
        router = Router(first.wait_for(r"Serving on (\S+)/v1")[1])
        assert ask(router, model, prompt, count=20)[0] == 0
        # The second entry ends in generated tokens, which only decode has.
        wait_until(lambda: len(list(tmp_path.glob("entries/" + "?" * 64))) == 2)
        router.wait_until_idle()
    wait_until(lambda: not first.family())

    with up(24) as second:
        router = Router(second.wait_for(r"Serving on (\S+)/v1")[1])
        # The router knows that little is missing, so decode loads the rest itself.
        cached, moved = ask(router, model, turn[:520])
        assert (cached, moved["route"], moved["transport"]) == (512, "local", "store")
        assert [router.total(role, "prompt_tokens_computed") for role in ("prefill", "decode")] == [
            0,
            8,
        ]
        cached, moved = ask(router, model, turn)
        assert (cached, moved["route"]) == (512, "disaggregated")
        assert counted(router, "prefill", "loaded_tokens") == 512
        assert router.total("prefill", "prompt_tokens_computed") <= len(turn) - 512
        router.wait_until_idle()


@pytest.mark.thorough
def test_a_hand_off_through_the_store_alone_and_a_store_that_fails(opened, model):
    store, address = start(opened, "--memory=16MiB")
    options = [*OPTIONS, "--store", address, "--store-timeout", 3]
    cluster = opened(Cluster(model, options=options, router=["--store", address, "--via-store"]))

    def through_the_store(seed):
        cached, moved = ask(cluster, model, random_prompt(530, seed))
        assert (cached, moved["route"], moved["transport"]) == (0, "disaggregated", "store")
        assert moved["tokens"] == 512

    through_the_store(seed=1)
    assert (
        cluster.total("decode", "tokens_pulled"),
        counted(cluster, "decode", "loaded_tokens"),
    ) == (0, 512)
    assert cluster.total("decode", "prompt_tokens_computed") == 18
    assert ask(cluster, model, random_prompt(100))[1]["route"] == "local"

    with store.frozen():
        for seed in (2, 3):
            assert ask(cluster, model, random_prompt(300, seed))[1]["route"] == "recomputed"
        # Only the first request waited for it.
        assert [counted(cluster, role, "failures") for role in ("prefill", "decode")] == [1, 1]
    for role in ("prefill", "decode"):
        cluster.programs[role][0].wait_for("the store answers again")
    through_the_store(seed=4)

    store.kill()
    assert ask(cluster, model, random_prompt(300, seed=5))[1]["route"] == "recomputed"
    cluster.wait_until_idle()


def test_kv_of_another_dtype_is_not_stored_as_a_workers_own(model, opened):
    shared = {"model": model, "store": opened(store_here(memory="16MiB")).address, "num_blocks": 64}
    prefill = opened(closing(Node("prefill", dtype="bfloat16", block_size=16, **shared)))
    decode = opened(closing(Node("decode", dtype="float32", block_size=16, **shared)))
    prompt = random_prompt(300)
    assert read_answer(decode.start_decode(prompt, prefill.prefill(prompt))).handoff.tokens == 299
    wait_until(lambda: prefill.info.store["saved_tokens"] and decode.info.store["dropped"])
    decode.decode(longer := [*prompt, *random_prompt(220)])  # From those blocks, so no better.
    decode.decode(own := random_prompt(300, seed=1))
    with StoreClient(shared["store"], decode.info.layout) as store:
        wait_until(lambda: store.lookup(own) == 256)  # A worker writes in order.
        assert store.lookup(longer) == 0
    wait_until(lambda: decode.info.store["saved_tokens"] == 256)


def test_a_store_that_is_short_of_descriptors_refuses_a_new_model_and_goes_on(opened):
    program, address = start(opened, "--memory", "16MiB")
    with ExitStack() as stack:
        user, process = User(stack, address), psutil.Process(program.process.pid)
        assert user.client.lookup(tokens(256)) == 0
        limits = process.rlimit(psutil.RLIMIT_NOFILE)
        process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + 5, limits[1]))
        other = User(stack, address, replace(LAYOUT, model="another"))
        with pytest.raises(OverloadedError, match="file descriptors"):
            other.put(tokens(256))
        process.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert other.put(tokens(256)) == other.get(tokens(256)) == 256
