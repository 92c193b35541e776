"""How a real vLLM pair is checked behind our router, on a GPU or on the CPU.

Kernels in bfloat16 or fp8 never equal transformers in float32. So an answer is right if its
logprobs are about as close to transformers' as are those of the decode instance working alone.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch
from transformers import AutoModelForCausalLM

from kvtransfer import KVLayout
from tests.checkpoints import random_prompt
from tests.vllm import gated
from tests.vllm.instances import handoff_of, routing, tokens_of
from tests.waiting import wait_until

SCORED = {"max_tokens": 32, "ignore_eos": True, "logprobs": 0}
LENGTHS = 4097, 3000, *range(40, 1500, 77)
"""An indexer chooses among the tokens only beyond 2,048."""
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@cache
def reference(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(_DEVICE)


@torch.inference_mode()
def error(model, prompt, reply):
    """The mean difference between the reply's logprobs and transformers', after that prompt."""
    tokens, given = tokens_of(reply), reply["choices"][0]["logprobs"]["token_logprobs"]
    logits = reference(model)(torch.tensor([prompt + tokens[:-1]], device=_DEVICE)).logits[0]
    expected = logits[-len(tokens) :].log_softmax(-1)[range(len(tokens)), tokens]
    return (expected.cpu() - torch.tensor(given)).abs().mean().item()


def bound_of(decode, prompts):
    alone = [decode.complete(prompt, **SCORED, cache_salt="alone") for prompt in prompts]
    return 2 * max(map(error, [decode.model] * len(prompts), prompts, alone)) + 0.05


def check_answers(decode, prompts, replies, others=None):
    """Also shows that the bound would have caught another prompt's KV."""
    others = others or [random_prompt(len(prompt) - 1, "other") + prompt[-1:] for prompt in prompts]
    models, bound = [decode.model] * len(prompts), bound_of(decode, prompts)
    worst = max(map(error, models, prompts, replies))
    wrong = min(map(error, models, others, replies))
    print(f"worst error {worst:.3f}, bound {bound:.3f}, with another prompt's KV {wrong:.3f}")
    assert worst < bound < wrong


@contextmanager
def routed(prefill, decode):
    with routing(decode.model, prefill, decode, "--min-remote-tokens", 0) as router:
        yield router


def check_pair(prefill, decode, transport, size, seed, lengths=LENGTHS):
    """It moves `size(tokens)` bytes of each prompt that way, and answers as transformers does."""
    prompts = [random_prompt(length, seed) for length in lengths]
    before = decode.metric("kvtransfer_pulls_total", transport=transport)
    # They go all at once, so that pulls overlap with steps.
    with routed(prefill, decode) as router, ThreadPoolExecutor(12) as clients:
        replies = list(clients.map(lambda prompt: router.complete(prompt, **SCORED), prompts))
    for length, reply in zip(lengths, replies, strict=True):
        moved = reply["kv_transfer"]
        assert (moved["route"], moved["transport"]) == ("disaggregated", transport)
        assert (moved["tokens"], moved["bytes"]) == (length - 1, size(length - 1))
    check_answers(decode, prompts, replies)
    assert decode.metric("kvtransfer_pulls_total", transport=transport) == before + len(prompts)
    assert decode.metric("kvtransfer_fallbacks_total") == 0
    prefill.wait_idle()
    decode.wait_idle()


def planned_bytes(model):
    """How many bytes the model's config says that so many tokens take, with their state."""
    layout = KVLayout.from_model(model, dtype="bfloat16", served=True)
    return lambda tokens: sum(
        layout.groups[plane.group].rows(tokens) * plane.row_bytes for plane in layout.planes
    )


def check_state_matters(prefill, decode, gate):
    """With the right attention and another prompt's state, an answer fails the comparison."""
    other, prompt = random_prompt(100, "kept"), random_prompt(100, "swapped")
    for command, each in [(gated.KEEP_STATE, other), (gated.SWAP_STATE, prompt)]:
        with gated.closed(gate, command):
            reply = decode.complete(each, **SCORED, kv_transfer_params=prefill.prefill(each))
        assert handoff_of(reply)["tokens"] == 99
    wrong, bound = error(decode.model, prompt, reply), bound_of(decode, [prompt])
    print(f"bound {bound:.3f}, with another prompt's state {wrong:.3f}")
    assert wrong > bound


def check_killed_between_chunks(prefill, decode, gate, length):
    """Prefill dies before its last chunk, while decode pulls. Decode then computes the prompt."""
    prompt = random_prompt(length, "killed")
    with routed(prefill, decode) as router, ThreadPoolExecutor(1) as client:
        with gated.closed(gate, f"until {length - 1}") as reached:
            asked = client.submit(router.complete, prompt, **SCORED)
            reached()
            wait_until(lambda: decode.metric("kv_cache_usage_perc"))
            prefill.kill()
        reply = asked.result()
    assert reply["kv_transfer"]["route"] == "recomputed"
    check_answers(decode, [prompt], [reply])
    decode.wait_idle()


def check_resumes(writer, reader, lengths):
    """The reader's next turns load the writer's last checkpoints, and answer as if it were cold."""
    prompts = [random_prompt(length, "resumed") for length in lengths]
    boundaries = [(length - 1) // 256 * 256 for length in lengths]
    for prompt in prompts:
        writer.complete(prompt, max_tokens=2)
    wait_until(lambda: writer.saved_tokens() == sum(boundaries), 120, 0.1)
    turns = [prompt + random_prompt(300 * (n % 2), "turn") for n, prompt in enumerate(prompts)]
    replies = [reader.complete(turn, **SCORED) for turn in turns]
    loaded = [(handoff_of(reply)["transport"], handoff_of(reply)["tokens"]) for reply in replies]
    assert loaded == [("store", boundary) for boundary in boundaries]
    # The comparison must fail if only the loaded tokens are another prompt's. A small random model
    # forgets those within a long turn, so that can be shown only for the short ones.
    cuts = [
        at if len(turn) - at < 100 else len(turn) - 1
        for at, turn in zip(boundaries, turns, strict=True)
    ]
    others = [random_prompt(at, "other") + turn[at:] for at, turn in zip(cuts, turns, strict=True)]
    check_answers(reader, turns, replies, others)
    writer.wait_idle()
    reader.wait_idle()
    return turns, replies
