"""Real instances and routers of the release, in one fleet with today's."""

import pytest

from kvtransfer.model.sampled import sampled_revision
from tests.checkpoints import random_prompt, reference_tokens
from tests.release import released
from tests.vllm.instances import Instance, routing, started, tokens_of
from tests.vllm.models import write_llama

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model = write_llama(folder := tmp_path_factory.mktemp("release"))
    options = model, "kv_both", "--dtype", "float32", "--max-num-batched-tokens", 128
    ours = [Instance(*options, weights_id=sampled_revision(folder)) for _ in range(2)]
    with started(Instance(*options, env=released()), *ours) as instances:
        yield dict(zip(("old", "new", "other new"), instances, strict=True))


@pytest.mark.parametrize(
    ("prefill", "decode", "router"),
    [("old", "new", "new"), ("new", "old", "new"), ("new", "other new", "old")],
)
def test_a_mixed_fleet_moves_the_kv(fleet, prefill, decode, router):
    pair, prompt = (fleet[prefill], fleet[decode]), random_prompt(300, prefill + decode)
    with routing(pair[0].model, *pair, env=released() if router == "old" else None) as front:
        reply = front.complete(prompt, max_tokens=12, ignore_eos=True)
    assert tokens_of(reply) == reference_tokens(pair[0].model, prompt, 12)
    assert (reply["kv_transfer"]["route"], reply["kv_transfer"]["tokens"]) == ("disaggregated", 299)
    for instance in pair:
        instance.wait_idle()
