"""The first token after a stored prefix, beside computing it and beside vLLM's own offloading.

Run `python -m tests.vllm_gpu.store_benchmark` where `make test-vllm-gpu` runs. Three prefixes take
turns in pools that hold one, so none is in a prefix cache. It prints quartiles in ms, as JSON.
"""

import json
import statistics
import tempfile
from contextlib import ExitStack

from tests.store.stores import start
from tests.vllm.instances import GpuInstance
from tests.vllm.models import GRAPHS
from tests.vllm_gpu.benchmark import MODELS, new_prompt
from tests.vllm_gpu.contenders import Contender, counters
from tests.waiting import wait_until

PREFIX, QUESTION, PREFIXES, ROUNDS, GIBIBYTES = 32_768, 16, 3, 5, 14
HITS = "external_prefix_cache_hits_total"


def first_token(instance, prefix, loaded):
    before = counters(instance)
    seconds = Contender(instance).first_token(prefix + new_prompt(QUESTION))
    gained = wait_until(lambda: (now := counters(instance) - before)["prompt_tokens_total"] and now)
    assert (gained[HITS], gained["prefix_cache_hits_total"]) == (loaded, 0), gained
    return 1000 * seconds


def main():
    with ExitStack() as stack:
        write, options = MODELS["8b"]
        model = write(stack.enter_context(tempfile.TemporaryDirectory()))
        _, store = start(stack.enter_context, f"--memory={GIBIBYTES}GiB")

        def make(role, *more, **named):
            instance = GpuInstance(model, role, *GRAPHS, *options, *more, pool="5G", **named)
            return stack.enter_context(instance)

        offloading = "--kv-offloading-size", GIBIBYTES
        instances = {
            "computed": make(None),
            "store": make("kv_both", store=store, store_timeout=60),
            "offloading": make(None, *offloading),
            "simple offloading": make(None, *offloading, env={"VLLM_USE_SIMPLE_KV_OFFLOAD": "1"}),
        }
        prefixes, times = [new_prompt(PREFIX) for _ in range(PREFIXES)], {}
        for instance in instances.values():
            for prefix in prefixes:
                first_token(instance.ready(), prefix, 0)
        wait_until(lambda: instances["store"].saved_tokens() == PREFIX * PREFIXES, 120, 0.2)
        for prefix in prefixes * (1 + ROUNDS):
            for label, instance in instances.items():
                taken = first_token(instance, prefix, 0 if label == "computed" else PREFIX)
                times.setdefault(label, []).append(taken)
        for label, taken in times.items():
            quartiles = [round(each, 1) for each in statistics.quantiles(taken[PREFIXES:])]
            print(
                json.dumps({"contender": label, "first token": quartiles, "first": round(taken[0])})
            )


if __name__ == "__main__":
    main()
