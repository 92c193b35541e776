"""Our connector beside NixlConnector and one plain instance, under real vLLM on one GPU.

Run `python -m tests.vllm_gpu.benchmark` where `make test-vllm-gpu` runs. The contenders take turns
in a new order each round, each with a new prompt. Each line of output is JSON, with quartiles in ms
or in requests a second, and chart.py draws it. Options that it does not know go to `vllm serve`.
"""

import argparse
import base64
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count, pairwise

from kvtransfer import Ticket
from tests.checkpoints import random_prompt, write_checkpoint
from tests.vllm.instances import GpuInstance, routing
from tests.vllm.models import GQA, GRAPHS, MLA, TRITON_GDN, write_8b, write_recurrent
from tests.vllm_gpu.contenders import NIXL, BareReader, Call, Contender, nixl_instance

TOKENS, RUNNING, CLIENTS = 4096, 16, 6
ALONE, BLOCK_OUTER = "one instance", f"{NIXL}, block-outer"
_8B = (
    *("--load-format", "dummy", "--max-model-len", 33_000),
    *("--worker-extension-cls", "tests.vllm_gpu.one_layer.Extension"),
)
_QWEN = {"num_hidden_layers": 32, "num_key_value_heads": 4, "head_dim": 256}
_QWEN |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
"""The cache of Qwen3.5-9B: 8 layers of attention, and 24 of state."""
MODELS = {
    "gqa": (partial(write_checkpoint, "llama", **GQA | {"num_hidden_layers": 32}), ()),
    "mla": (partial(write_checkpoint, "deepseek_v3", **MLA | {"num_hidden_layers": 61}), ()),
    "8b": (write_8b, _8B),
    "hybrid": (
        partial(write_recurrent, "qwen3_5_text", **_QWEN),
        (*TRITON_GDN, "--mamba-ssm-cache-dtype", "float32"),
    ),
}
_seeds = count()


def new_prompt(tokens=TOKENS):
    return random_prompt(tokens, next(_seeds))


class Race:
    """One model's instances, and what each of them has taken."""

    def __init__(self, stack, name, options):
        write, own = MODELS[name]
        self._model = write(stack.enter_context(tempfile.TemporaryDirectory()))
        self._stack, self._name, self._is_large = stack, name, name == "8b"

        def make(role, **named):
            named["pool"] = "5G" if name in ("8b", "hybrid") else "2G"
            instance = GpuInstance(self._model, role, *GRAPHS, *own, *options, **named)
            self._instances.append(stack.enter_context(instance))
            return instance

        self._instances, self.contenders = [], {}
        self.contenders[ALONE] = Contender(make(None))
        layouts = {BLOCK_OUTER: {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}, NIXL: {}}
        if name == "hybrid":  # Its blocks are large already, but its state has two orders.
            layouts = {f"{NIXL}, DS": {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}, NIXL: {}}
        for label in [BLOCK_OUTER] if self._is_large else layouts:  # Memory is short for both.
            roles = "kv_producer", "kv_consumer"
            prefill, decode = (nixl_instance(make, role, **layouts[label]) for role in roles)
            self.contenders[label] = Contender(decode, decode, prefill, "nixl_xfer_time_seconds")
        self.prefill = make("kv_producer", transport="ucx")
        transports = ["local", "ucx", *["zmq"] * self._is_large]
        self._decodes = {each: make("kv_consumer", transport=each) for each in transports}

    def prepare(self):
        """Each of our pairs gets a router, and the pools serve mixed traffic."""
        for instance in self._instances:
            instance.ready()
        for transport, decode in self._decodes.items():
            router = self._stack.enter_context(routing(self._model, self.prefill, decode))
            self.contenders[transport] = Contender(router, decode)
        with ThreadPoolExecutor() as threads:
            list(threads.map(self._wear, self.contenders.values()))

    def _wear(self, contender):
        """A fresh pool would hand out all of its blocks in one run."""

        def serve(seed):
            rng = random.Random(seed)
            contender.first_token(new_prompt(rng.randint(100, 2500)), max_tokens=rng.randint(1, 64))

        with ThreadPoolExecutor(8) as clients:
            list(clients.map(serve, range(64)))

    def take_turns(self, what, turns, rounds, warm_up=2):
        """Run each turn once a round, and print the quartiles of each figure that it returns."""
        figures = defaultdict(lambda: defaultdict(list))
        for number in range(warm_up + rounds):
            taken = {}
            for label in random.Random(number).sample(list(turns), len(turns)):
                time.sleep(0.05)  # The last turn's instances come to rest.
                taken[label] = turns[label]()
            for label, own in taken.items() if number >= warm_up else ():
                if "first token" in own and label != ALONE:
                    own["added"] = own["first token"] - taken[ALONE]["first token"]
                for name, value in own.items():
                    figures[label][name].append(value if name == "rate" else 1000 * value)
        for label, own in sorted(figures.items()):
            quartiles = {k: [round(q, 2) for q in statistics.quantiles(v)] for k, v in own.items()}
            print(
                json.dumps({"model": self._name, **what, "contender": label} | quartiles),
                flush=True,
            )

    def first_tokens(self, tokens, rounds):
        def turn(contender):
            with contender.pulling([prompt := new_prompt(tokens)]) as figures:
                figures["first token"] = contender.first_token(prompt)
            return figures

        contenders = dict(self.contenders)
        for transport, decode in self._decodes.items() if tokens == TOKENS else ():
            contenders[f"{transport}, one leg after the other"] = Contender(
                decode, decode, self.prefill
            )
        turns = {label: partial(turn, each) for label, each in contenders.items()}
        self.take_turns({"tokens": tokens}, turns, rounds, 3 if tokens == TOKENS else 1)

    def throughput(self, rounds):
        """Prefill under load. A reader without a model pulls behind each early ticket."""

        def turn(server, send):
            calls = [Call(server, new_prompt()) for _ in range(4 * CLIENTS)]
            began = time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as clients:
                list(clients.map(send, calls))
            return {"rate": len(calls) / (time.perf_counter() - began)}

        with BareReader(self.prefill, TOKENS, "cuda", "local") as reader:
            plain = self.contenders[ALONE].front, lambda call: call.send(max_tokens=1).read()
            ours = self.prefill, partial(reader.prefill, piece=1 << 30)  # As our router learns.
            turns = {ALONE: partial(turn, *plain), "our prefill": partial(turn, *ours)}
            self.take_turns({"load": "prefill"}, turns, rounds, warm_up=1)
            pulled = [each.result(60).tokens for each in reader.pulls]
            assert pulled == [TOKENS - 1] * 4 * CLIENTS * (1 + rounds)

    def zmq_into_the_host(self, rounds):
        """When the KV has arrived at a reader that takes none of prefill's GPU."""

        def turn(way):
            call, began = Call(self.prefill, prompt := new_prompt()), time.perf_counter()
            reader.pulls.clear()
            if way == "overlapped":
                reader.prefill(call, 32 << 20)
            else:
                ticket = Ticket.from_bytes(base64.b64decode(call.prefill()["ticket"]))
                replied = time.perf_counter() - began
                reader.pull(ticket, prompt)
            assert reader.pulls[0].result(60).transport == "zmq"
            arrived = {"arrived": time.perf_counter() - began}
            return arrived if way == "overlapped" else arrived | {"prefill": replied}

        with BareReader(self.prefill, TOKENS, "cpu", "zmq") as reader:
            turns = {way: partial(turn, way) for way in ("overlapped", "one leg after the other")}
            self.take_turns({"load": "zmq into the host"}, turns, rounds)

    def time_between_tokens(self, rounds):
        """Decode runs other answers, while requests of 4,096 tokens come one after another."""

        def turn(contender):
            prompts, times = [new_prompt() for _ in range(10)], []
            others = Call(contender.decode, [1]).streaming(2000, n=RUNNING, temperature=1)
            with ThreadPoolExecutor(1) as thread, contender.pulling(prompts), others as lines:
                arrivals = thread.submit(lambda: list(map(contender.first_token, prompts)))
                while not arrivals.done() and (line := lines.readline()):
                    if b'"index":0,' in line:
                        times.append(time.perf_counter())
                assert line and arrivals.result(), "the other answers ended first"
            gaps = statistics.quantiles([b - a for a, b in pairwise(times)], n=100)
            return {"p50": gaps[49], "p99": gaps[98]}

        pairs = {label: each for label, each in self.contenders.items() if each.decode}
        turns = {label: partial(turn, each) for label, each in pairs.items()}
        self.take_turns({"load": "decode"}, turns, rounds, warm_up=0)

    def run(self, rounds):
        self.first_tokens(TOKENS, rounds)
        for tokens in (1024, 16_384, 32_768) if self._is_large else ():
            self.first_tokens(tokens, rounds if tokens < TOKENS else max(rounds // 3, 2))
        if self._is_large:
            self.zmq_into_the_host(rounds)
        if self._name != "hybrid":  # The reader without a model has only one block table.
            self.throughput(max(rounds // 5, 2))
        self.time_between_tokens(max(rounds // 7, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS, help="They start side by side.")
    parser.add_argument("--rounds", type=int, default=21)
    given, options = parser.parse_known_args()
    with ExitStack() as stack:
        races = [Race(stack, name, options) for name in given.models]
        for race in races:
            race.prepare()
        for race in races:
            race.run(max(given.rounds, 2))


if __name__ == "__main__":
    main()
