"""Our backend beside SGLang's own Mooncake backend, each in a real pair on the CPU.

Run `tests/sglang/run PYTHON benchmark`. The time is SGLang's own: from when prefill has sampled its
token until its sender is done. No chunk leaves before that, so it covers the whole transfer. The
pairs take turns in a new order each round. Each line of output is JSON, with quartiles in ms.
"""

import argparse
import json
import random
import statistics
import tempfile
from functools import partial

from tests.checkpoints import random_prompt, write_checkpoint
from tests.sglang.instances import Instance, both_legs, tokens_of
from tests.sglang.models import DEEPSEEK_KEYS
from tests.vllm.instances import started
from tests.vllm.models import amend

TOKENS = 1000
_GQA = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8}
_MLA = {"num_hidden_layers": 61, "num_attention_heads": 1, "num_key_value_heads": 1}
_MLA |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 99}
MODELS = {
    "gqa": (partial(write_checkpoint, "llama", head_dim=128, **_GQA), 1),
    "mla": (lambda to: amend(write_checkpoint("deepseek_v3", to, **_MLA), **DEEPSEEK_KEYS), 64),
}
"""Narrow models with the caches of Llama-3-8B and DeepSeek-V3, and the size of their pages."""
_AT_ONCE = {"SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX": "0"}
_POOLED = {"MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
CONTENDERS = {
    "mooncake_tcp": {"backend": "mooncake_tcp", "env": _AT_ONCE | _POOLED},
    "local": {"transport": "local", "env": _AT_ONCE},
    "zmq": {"transport": "zmq", "env": _AT_ONCE},
}
STAGE = "per_stage_req_latency_seconds_sum"


def transfer(prefill, decode, prompt):
    """Returns the milliseconds, and decode's tokens."""
    before = prefill.metric(STAGE, stage="prefill_transfer_kv_cache")
    tokens = tokens_of(both_legs(prefill, decode, prompt, count=2))
    return 1000 * (prefill.metric(STAGE, stage="prefill_transfer_kv_cache") - before), tokens


def measure(name, folder, rounds):
    write, page = MODELS[name]
    model, options = write(folder), ("--dtype", "bfloat16", "--page-size", page)
    pairs = {
        contender: [Instance(model, role, *options, **how) for role in ("prefill", "decode")]
        for contender, how in CONTENDERS.items()
    }
    times = {contender: [] for contender in pairs}
    with started(*(instance for pair in pairs.values() for instance in pair)):
        for seed in range(rounds + 2):
            prompt, answers = random_prompt(TOKENS, seed), []
            for contender in random.sample([*pairs], len(pairs)):
                milliseconds, tokens = transfer(*pairs[contender], prompt)
                times[contender] += [milliseconds] * (seed >= 2)
                answers.append(tokens)
            assert all(tokens == answers[0] for tokens in answers)
    peer = statistics.median(times["mooncake_tcp"])
    for contender, each in times.items():
        quartiles = [round(value, 1) for value in statistics.quantiles(each)]
        line = {"ms": quartiles, "times as fast": round(peer / statistics.median(each), 2)}
        print(json.dumps({"model": name, "contender": contender} | line), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    for name in arguments.model or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, folder, arguments.rounds)
