"""KV leaves layer by layer, and only the KV that decode lacks."""

import pytest
import torch

from kvtransfer.errors import KVTransferError
from kvtransfer_services.engine.engine import Computed
from tests.checkpoints import random_prompt, reference_tokens
from tests.engine.driving import PATIENCE, Gate, eventually
from tests.worker.cluster import read_answer

PROMPT = random_prompt(49)


def tokens_held(node):
    """By layer. The pool starts as NaN."""
    cache = node.engine.cache
    return [int(cache.view(layer, "v").isfinite().flatten(2).all(2).sum()) for layer in range(3)]


def test_early_layers_arrive_while_later_ones_are_uncomputed(transport, device, start, llama):
    prefill = start("prefill", device=device, max_num_batched_tokens=32)
    decode = start("decode", device=device, transport=transport)
    gate = Gate(prefill.engine.runner.model.layers[1].input_layernorm, "forward")
    events = prefill.start_prefill(PROMPT)
    steps = decode.start_decode(PROMPT, next(events).ticket)
    for computed, pulled in (([32, 0, 0], [32, 0, 0]), ([49, 32, 32], [48, 32, 32])):
        eventually(lambda pulled=pulled: tokens_held(decode) == pulled)
        assert (tokens_held(prefill), decode.info.tokens_pulled) == (computed, 0)
        gate.let_pass(1)
    answer = read_answer(steps)
    assert (answer.tokens, answer.handoff.tokens) == (reference_tokens(llama, PROMPT, 8), 48)
    assert answer.handoff.bytes == 48 * 3 * 2 * 32 * 4


def test_a_step_that_is_run_again_leaves_announced_layers_alone(start):
    engine = start("prefill").engine
    heard, cache, gate = [], engine.cache, Gate(engine.scheduler, "admit")

    def mark(tokens, layers):
        heard.append(layers)
        cache.view(layers - 1, "v")[0, 0] = 0.5

    def fail(tokens, layers):
        if layers >= 2:
            raise RuntimeError("injected")

    healthy, broken = (engine.submit(PROMPT[:count], None, paused=True) for count in (5, 9))
    healthy.resume(0, mark)
    broken.resume(0, fail)
    gate.open()
    assert (healthy.wait(PATIENCE).blocks, healthy.wait(PATIENCE)) == ((0,), Computed(5))
    assert heard == [1, 2, 3]
    broken.wait(PATIENCE)
    with pytest.raises(KVTransferError, match="injected"):
        broken.wait(PATIENCE)
    assert all(torch.all(cache.view(layer, "v")[0, 0] == 0.5) for layer in range(3))
    healthy.close()
    broken.close()


@pytest.mark.parametrize("blocks", [0, 1, 2, 3])
def test_decode_pulls_only_what_it_lacks(blocks, transport, start, llama):
    prefill, decode = start("prefill"), start("decode", transport=transport)
    decode.decode([*PROMPT[: 16 * blocks], 0], count=1)
    answer = decode.decode(PROMPT, prefill.prefill(PROMPT))
    assert answer.tokens == reference_tokens(llama, PROMPT, 8)
    assert (answer.handoff.route, answer.handoff.tokens) == ("disaggregated", 48 - 16 * blocks)
    assert decode.info.prompt_tokens_computed == 16 * blocks + 1 + 1


def test_kv_from_a_failed_pull_is_not_cached(start, llama):
    prefill, decode = start("prefill", max_num_batched_tokens=32), start("decode")
    gate = Gate(prefill.engine.runner, "step")
    gate.let_pass(1)
    events = prefill.start_prefill(PROMPT)
    steps = decode.start_decode(PROMPT, next(events).ticket)
    eventually(lambda: tokens_held(decode) == [32] * 3)
    steps.cancel()
    decode.await_idle()
    gate.open()
    assert decode.decode(PROMPT).tokens == reference_tokens(llama, PROMPT, 8)
    assert decode.info.prompt_tokens_computed == len(PROMPT)
