"""Our connector beside NixlConnector and one plain instance, under real vLLM on one GPU.

Run `python -m tests.vllm_gpu.benchmark` where `make test-vllm-gpu` runs. The contenders take turns
in a new order each round, each with a new prompt. Figures are quartiles, in ms. Options that it
does not know go to `vllm serve`.
"""

import argparse
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from tests.checkpoints import random_prompt, write_checkpoint
from tests.vllm.instances import GpuInstance, free_ports, routing
from tests.vllm.models import GQA, GRAPHS, MLA, write_8b
from tests.waiting import wait_until

TOKENS, WARM_UP, RUNNING = 4096, 3, 16
MODELS = {
    "gqa": (partial(write_checkpoint, "llama", **GQA | {"num_hidden_layers": 32}), ()),
    "mla": (partial(write_checkpoint, "deepseek_v3", **MLA | {"num_hidden_layers": 61}), ()),
    "8b": (write_8b, ("--load-format", "dummy")),
}
NIXL, BLOCK_OUTER = "NixlConnector", "NixlConnector, block-outer"


def nixl_instance(make, role, **env):
    side_channel = {"HOST": "127.0.0.1", "PORT": str(free_ports())}
    env |= {f"VLLM_NIXL_SIDE_CHANNEL_{key}": value for key, value in side_channel.items()}
    connector = {"kv_connector": NIXL, "kv_connector_module_path": "tests.vllm_gpu.tuned_nixl"}
    return make(role, env=env | {"NIXL_ROLE": role}, connector=connector)


def pull_metric(name):
    return "nixl_xfer_time_seconds" if NIXL in name else "kvtransfer_pull_seconds"


def counters(instance):
    """vLLM's metrics, summed over their labels. Prometheus's own parser would take longer."""
    totals = Counter()
    text = instance.http.get("/metrics").text
    for name, value in re.findall(r"^vllm:(\w+_(?:sum|count|total))\{.* (\S+)$", text, re.M):
        totals[name] += float(value)
    return totals


@contextmanager
def streaming(server, prompt, **fields):
    """Gives the lines of an answer that has begun. Leaving early aborts the request."""
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 2, "ignore_eos": True}
    with server.http.stream("POST", "/v1/completions", json=body | fields | {"stream": True}) as r:
        lines = r.iter_lines()
        first = next(lines)
        assert '"choices":[{' in first.replace(" ", ""), first
        yield lines


def first_token(server, prompt, **fields):
    """The seconds until it came."""
    began = time.perf_counter()
    with streaming(server, prompt, **fields) as lines:
        seconds = time.perf_counter() - began
        list(lines)
    return seconds


class Race:
    """One model's instances, and what each of them has taken."""

    def __init__(self, stack, name, options):
        write, own = MODELS[name]
        self._model = write(stack.enter_context(tempfile.TemporaryDirectory()))
        self._stack, self.times = stack, defaultdict(list)

        def make(role, **named):
            instance = GpuInstance(self._model, role, *GRAPHS, *own, *options, pool="2G", **named)
            return stack.enter_context(instance)

        self.single = make(None)
        roles = "kv_producer", "kv_consumer"
        self.pairs = {NIXL: [nixl_instance(make, role) for role in roles]}
        if name != "8b":  # Two more of those would not fit on one GPU.
            outer = partial(nixl_instance, make, VLLM_KV_CACHE_LAYOUT="BLHNC")
            self.pairs[BLOCK_OUTER] = [outer(role) for role in roles]
        prefill = make("kv_producer", transport="ucx")
        for transport in ("ucx", "local"):
            self.pairs[transport] = [prefill, make("kv_consumer", transport=transport)]

    def prepare(self):
        """A router watches our pair over ucx, as in a cluster."""
        self.single.ready()
        for pair in self.pairs.values():
            for instance in pair:
                instance.ready()
        self._router = self._stack.enter_context(routing(self._model, *self.pairs["ucx"]))
        with ThreadPoolExecutor() as threads:
            list(threads.map(self._wear, self.pairs))
        self.single.complete([1])

    def _wear(self, name):
        """Serve mixed traffic, since a fresh pool hands out all of its blocks in one run."""
        prefill, decode = self.pairs[name]

        def serve(seed):
            rng = random.Random(seed)
            prompt = random_prompt(rng.randint(100, 2500), f"{name}/{seed}")
            params = prefill.prefill(prompt)
            decode.complete(prompt, max_tokens=rng.randint(1, 64), kv_transfer_params=params)

        with ThreadPoolExecutor(8) as clients:
            list(clients.map(serve, range(64)))

    def turns(self):
        turns = {"one instance": partial(self._alone, self.single)}
        for label, name in (("NixlConnector's", NIXL), ("our", "ucx")):
            turns[f"{label} prefill, no transfer"] = partial(self._alone, self.pairs[name][0])
        for name in self.pairs:
            turns[name] = partial(self._two_legs, name, False)
            turns[f"{name}, under load"] = partial(self._two_legs, name, True)
        turns["ucx, behind our router"] = self._routed
        return turns

    def run(self, rounds):
        turns = self.turns()
        for number in range(WARM_UP + rounds):
            for label in random.Random(number).sample(list(turns), len(turns)):
                time.sleep(0.03)  # The last turn's instances come to rest.
                figures = turns[label](random_prompt(TOKENS, f"{label}/{number}"))
                for what, seconds in figures.items() if number >= WARM_UP else ():
                    self.times[label, what].append(seconds)

    def _alone(self, instance, prompt):
        began = time.perf_counter()
        with streaming(instance, prompt, max_tokens=17) as lines:
            first = time.perf_counter()
            list(lines)
        return {"first token": first - began, "next token": (time.perf_counter() - first) / 16}

    def _two_legs(self, name, loaded, prompt):
        """Under load, decode runs other requests, but not while prefill needs their GPU."""
        prefill, decode = self.pairs[name]
        before, began = counters(decode), time.perf_counter()
        params = prefill.prefill(prompt, return_token_ids=False)
        figures = {"prefill's leg": time.perf_counter() - began}
        others = streaming(decode, [1], n=RUNNING, temperature=1, max_tokens=1000)
        with others if loaded else nullcontext():
            figures["decode's leg"] = first_token(decode, prompt, kv_transfer_params=params)
        figures["first token"] = sum(figures.values())
        after = self._pulled(name, before)
        figures["pull"] = after[f"{pull_metric(name)}_sum"]
        if NIXL in name:
            figures["descriptors"] = after["nixl_num_descriptors_sum"] / 1000  # Shown as ms are.
        if loaded:
            del figures["prefill's leg"], figures["first token"]
        return figures

    def _routed(self, prompt):
        before, seconds = counters(self.pairs["ucx"][1]), first_token(self._router, prompt)
        self._pulled("ucx", before)
        return {"first token": seconds}

    def _pulled(self, name, before):
        """What decode's counters have gained, which must be one pull of the whole prompt."""
        decode, pulls = self.pairs[name][1], f"{pull_metric(name)}_count"
        gained = wait_until(lambda: (now := counters(decode) - before)[pulls] and now)
        assert gained[pulls] == 1 and gained["external_prefix_cache_hits_total"] >= TOKENS - 1
        ever = before + gained  # A link on TCP is counted once, when it is made.
        assert not ever["kvtransfer_pull_failures_total"] + ever["kvtransfer_fallbacks_total"]
        return gained

    def quartiles(self):
        table = defaultdict(dict)
        for (label, what), seconds in sorted(self.times.items()):
            table[label][what] = [round(1000 * each, 2) for each in statistics.quantiles(seconds)]
        return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS, help="They start side by side.")
    parser.add_argument("--rounds", type=int, default=30)
    given, options = parser.parse_known_args()
    with ExitStack() as stack:
        races = {name: Race(stack, name, options) for name in given.models}
        for race in races.values():
            race.prepare()
        for name, race in races.items():
            race.run(max(given.rounds, 2))
            for label, figures in race.quartiles().items():
                print(f"{name}: {label}: {json.dumps(figures)}")
            sys.stdout.flush()


if __name__ == "__main__":
    main()
