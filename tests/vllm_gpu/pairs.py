"""Real vLLM instances that share one GPU."""

from contextlib import ExitStack

import torch

from kvtransfer import WorkerClient
from tests.vllm import gated
from tests.vllm.answers import reference
from tests.vllm.instances import GpuInstance

PREFILL, DECODE, EAGER = "kv_producer", "kv_consumer", "--enforce-eager"
LAYERS, GQA_ROW = 4, 2 * 8 * 128 * 2


class Fleet(ExitStack):
    """Instances by name, which start side by side. One module's fit on the GPU together."""

    def __init__(self):
        super().__init__()
        self._instances = {}
        self.callback(torch.cuda.empty_cache)
        self.callback(reference.cache_clear)

    def add(self, name, model, role, *options, **named):
        """A prefill publishes every layer, so that a watermark that rose too soon would show."""
        named |= {"connector": gated.CONNECTOR} if role == PREFILL else {}
        self._instances[name] = self.enter_context(GpuInstance(model, role, *options, **named))

    def settle(self):
        for instance in self._instances.values():
            instance.settle()

    def __getitem__(self, name):
        return self._instances[name].ready()

    def layout(self, name):
        with WorkerClient(f"127.0.0.1:{self[name].kv_port}") as worker:
            return worker.describe().layout

    def block_size(self, name):
        return self.layout(name).groups[0].block_size


def every_token(row):
    return lambda tokens: LAYERS * tokens * row
