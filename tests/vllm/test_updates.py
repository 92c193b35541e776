"""Real servers take new weights in place, as under a trainer that never resets their caches.

The tests follow one fleet through its updates, in order. Every answer is transformers'.
"""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.checkpoints import random_prompt, reference_tokens, retrained
from tests.store.stores import start
from tests.vllm.instances import Instance, handoff_of, routing, started, tokens_of
from tests.vllm.models import write_llama
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

OPTIONS = [
    *("--dtype", "float32", "--block-size", 128, "--weight-transfer-config", '{"backend": "file"}'),
    *("--worker-extension-cls", "tests.vllm.trainer.Extension"),
]
PROMPT = random_prompt(300)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Decode's rank is in a process of its own."""
    old = write_llama(tmp_path_factory.mktemp("old"))
    new = retrained(old, tmp_path_factory.mktemp("new"), rows=range(0, 256, 4))
    assert reference_tokens(old, PROMPT, 12) != reference_tokens(new, PROMPT, 12)
    with ExitStack() as stack:
        _, store = start(stack.enter_context, "--memory", "64MiB")

        def instance(role, apart):
            env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": apart}
            return Instance(old, role, *OPTIONS, env=env, store=store, store_timeout=60)

        pair = started(instance("kv_producer", "0"), instance("kv_consumer", "1"))
        prefill, decode = stack.enter_context(pair)
        options = "--min-remote-tokens", 0, "--store", store
        router = stack.enter_context(routing(old, prefill, decode, *options))
        yield SimpleNamespace(old=old, new=new, prefill=prefill, decode=decode, router=router)


def call(instance, route, **body):
    instance.http.post(route, json=body).raise_for_status()


def update(instance, model, version=None):
    call(instance, "/start_weight_update")
    call(instance, "/update_weights", update_info={"path": f"{model}/model.safetensors"})
    call(instance, "/finish_weight_update", weight_version=version)


def served(instance, model, prompt, params=None):
    """The route, and how many tokens it did not compute."""
    if params:  # vLLM would report prefill's count in place of its own.
        params.pop("remote_prefill_cached_tokens", None)
    reply = instance.complete(prompt, kv_transfer_params=params)
    assert tokens_of(reply) == reference_tokens(model, prompt, 12)
    return handoff_of(reply)["route"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def routed(fleet, model, prompt):
    reply = fleet.router.complete(prompt, max_tokens=12, ignore_eos=True)
    assert tokens_of(reply) == reference_tokens(model, prompt, 12)
    return reply["kv_transfer"]["route"]


def await_groups(fleet, **states):
    """By the start of each revision."""

    def groups():
        listed = fleet.router.http.get("/cluster").json()["groups"]
        return sorted((group["fingerprint"].split("@")[1][:5], group["state"]) for group in listed)

    wait_until(lambda: groups() == sorted((name[:5], state) for name, state in states.items()))


def test_the_old_weights_kv_is_in_both_caches_and_in_the_store(fleet):
    with fleet.prefill.saving(256):
        served(fleet.prefill, fleet.old, PROMPT)
    assert served(fleet.decode, fleet.old, PROMPT) == ("local", 256)
    assert routed(fleet, fleet.old, random_prompt(200)) == "disaggregated"


def test_weights_without_a_name_take_no_kv_and_store_none(fleet):
    decode, saved = fleet.decode, fleet.decode.saved_tokens()
    update(decode, fleet.new)
    assert served(decode, fleet.new, PROMPT, fleet.prefill.prefill(PROMPT)) == ("recomputed", 0)
    decode.wait_for("the weights differ")
    await_groups(fleet, local="waiting", unnamed="decode-only")
    assert routed(fleet, fleet.new, random_prompt(200)) == "local"
    decode.wait_idle()
    assert decode.saved_tokens() == saved


def test_a_ticket_from_before_its_sources_update_stays_the_old_weights(fleet):
    params = fleet.prefill.prefill(prompt := random_prompt(201))
    update(fleet.prefill, fleet.new, "step1")
    call(fleet.decode, "/update_weight_version", new_version="step1")
    assert served(fleet.decode, fleet.new, prompt, params) == ("recomputed", 0)
    fleet.prefill.wait_idle()


def test_named_weights_pair_and_store_again(fleet):
    await_groups(fleet, step1="disaggregated")
    with fleet.prefill.saving(2 * 256):
        assert routed(fleet, fleet.new, random_prompt(202)) == "disaggregated"
        assert served(fleet.prefill, fleet.new, PROMPT) == ("local", 0)
        served(fleet.prefill, fleet.new, prompt := random_prompt(301))
    assert served(fleet.decode, fleet.new, prompt) == ("local", 256)


def test_a_reload_from_disk_is_an_update_too(fleet):
    for instance in (fleet.prefill, fleet.decode):
        call(instance, "/collective_rpc", method="reload_weights")
        call(instance, "/update_weight_version", new_version="step2")
    await_groups(fleet, step2="disaggregated")
    assert served(fleet.decode, fleet.old, random_prompt(301)) == ("local", 0)
    assert routed(fleet, fleet.old, random_prompt(202)) == "disaggregated"
