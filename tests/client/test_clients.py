"""A program that uses only the public interface, against real workers."""

import asyncio
import gc
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvtransfer import (
    AsyncWorkerClient,
    Connector,
    KVLayout,
    PagedCache,
    Sampling,
    Ticket,
    WorkerClient,
)
from kvtransfer.errors import InvalidRequestError, PeerUnavailableError
from kvtransfer.keys import Prompt
from tests.checkpoints import random_prompt, reference_tokens
from tests.cluster import reserved_port
from tests.waiting import wait_until
from tests.worker.cluster import Node

GREEDY = Sampling(max_tokens=6, ignore_eos=True)


@pytest.fixture(scope="module")
def nodes(model):
    nodes = Node("prefill", model=model, block_size=16), Node("decode", model=model, block_size=24)
    yield nodes
    for node in nodes:
        node.close()


@pytest.fixture
def workers(nodes):
    """The addresses of prefill and decode, which must hold nothing after the test."""
    yield [node.worker.address for node in nodes]
    for node in nodes:
        node.await_idle()


def check(steps, model, prompt):
    assert [token for step in steps for token in step.tokens] == reference_tokens(model, prompt, 6)
    assert (steps[0].handoff.route, steps[0].handoff.tokens) == ("disaggregated", len(prompt) - 1)
    assert steps[-1].finish_reason == "length"


def test_a_ticket_is_handed_to_a_decode_worker(model, workers):
    prompt = random_prompt(50, seed=1)
    with WorkerClient(workers[0]) as prefill, WorkerClient(workers[1]) as decode:
        assert (prefill.describe().role, decode.describe().role) == ("prefill", "decode")
        assert decode.describe().layout.groups[0].block_size == 24
        with prefill.prefill(prompt) as offered:
            ticket = Ticket.from_bytes(bytes(offered.ticket))
            check(list(decode.decode(prompt, GREEDY, ticket)), model, prompt)


def test_the_same_from_asyncio(model, workers):
    async def serve(prompt):
        async with (
            AsyncWorkerClient(workers[0]) as prefill,
            AsyncWorkerClient(workers[1]) as decode,
            prefill.prefill(prompt) as offered,
        ):
            assert (await prefill.describe()).role == "prefill"
            return [step async for step in decode.decode(prompt, GREEDY, offered.ticket)]

    async def together():
        return await asyncio.gather(*map(serve, prompts))

    prompts = [random_prompt(40 + seed, seed) for seed in (2, 3)]
    for prompt, steps in zip(prompts, asyncio.run(together()), strict=True):
        check(steps, model, prompt)


def test_kv_pulled_into_ones_own_tensors_is_what_transformers_computes(model, workers):
    prompt, blocks = random_prompt(45, seed=4), [4, 0, 6, 2, 1]
    layout = KVLayout.from_model(model, dtype="float32", block_size=10, order="lbphnd")
    heads, channels = len(layout.planes[0].heads), layout.planes[0].channels
    tensors = [torch.zeros(7, 2, heads, 10, channels) for _ in layout.tensors]

    async def pull():
        with Connector(PagedCache(layout, tensors)) as connector:
            async with AsyncWorkerClient(workers[0]) as worker, worker.prefill(prompt) as offered:
                return await connector.pull(offered.ticket, prompt, blocks)

    assert asyncio.run(pull()).tokens == 45
    with torch.inference_mode():
        cache = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([prompt])).past_key_values
    for tensor, layer in zip(tensors, cache.layers, strict=True):
        pulled = tensor[blocks].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :45]
        torch.testing.assert_close(pulled, torch.cat([layer.keys, layer.values]), atol=1e-4, rtol=0)


def test_a_ticket_that_nobody_pulls_is_given_back(nodes, workers):
    with WorkerClient(workers[0]) as worker, worker.prefill(random_prompt(30, seed=5)) as offered:
        offered.wait(on_progress=(computed := []).append)
        assert computed[-1] == 30 and worker.describe().leases == 1
    assert nodes[0].info.leases == 0


def test_errors_are_typed(workers):
    with (
        WorkerClient(workers[0]) as worker,
        pytest.raises(InvalidRequestError, match="vocabulary"),
        worker.prefill([10**6]),
    ):
        pass
    with reserved_port() as port, WorkerClient(f"127.0.0.1:{port}") as nobody:  # noqa: SIM117
        with pytest.raises(PeerUnavailableError, match=str(port)):
            nobody.describe()


def test_the_example_gives_the_text_of_transformers_alone(model, nodes, workers, capsys):
    text, tokenizer = "A prompt that a worker computes.", AutoTokenizer.from_pretrained(model)
    prompt, before = tokenizer.encode(text), nodes[0].info.prompt_tokens_computed
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "transformers_decode.py")
    example["main"](str(model), workers[0], text)
    printed = capsys.readouterr()
    assert printed.out == tokenizer.decode(reference_tokens(model, prompt, 20)) + "\n"
    assert f"tokens={len(prompt) - 1}," in printed.err
    wait_until(lambda: nodes[0].info.prompt_tokens_computed == before + len(prompt))


def test_a_long_prompt_is_not_kept_after_its_call():
    prompt = Prompt(range(100_000))
    kept = weakref.ref(prompt)
    with (
        reserved_port() as port,
        WorkerClient(f"127.0.0.1:{port}") as client,
        pytest.raises(PeerUnavailableError),
    ):
        next(client.decode(prompt, Sampling()))
    del prompt
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("prompt", [None, 5, [[1, 2]], torch.ones(1, 3, dtype=torch.long).numpy()])
def test_decode_refuses_a_prompt_that_is_no_list_of_tokens(workers, prompt):
    with WorkerClient(workers[1]) as worker, pytest.raises(InvalidRequestError, match="prompt"):
        next(worker.decode(prompt, GREEDY))
