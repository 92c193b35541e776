"""Drive an engine from a test."""

import threading

from kvtransfer.client import Sampling, Step
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.settings import EngineSettings
from tests.waiting import wait_until

PATIENCE = 60
# Models this small gain nothing from a second thread, and on a busy machine they lose much.
DEFAULTS = {"device": "cpu", "dtype": "float32", "threads": 1}


def start_engine(model, **settings):
    """Every slot of its pool starts as NaN, so reading one that was never written shows."""
    engine = Engine(EngineSettings(model=model, **DEFAULTS | {"num_blocks": 64} | settings))
    poison(engine.cache)
    return engine


def poison(cache):
    for plane in cache.layout.planes:
        cache.view(*plane.key).fill_(float("nan"))


def greedy(count):
    return Sampling(max_tokens=count, ignore_eos=True)


def collect(job):
    """A job's tokens and finish reason."""
    tokens = []
    while event := job.wait(PATIENCE):
        if isinstance(event, Step):
            tokens += event.tokens
            if event.finish_reason:
                return tokens, event.finish_reason
    raise TimeoutError("the job stalled")


def generate(engine, prompts, sampling):
    jobs = [engine.submit(prompt, sampling) for prompt in prompts]
    return [collect(job)[0] for job in jobs]


def eventually(condition):
    wait_until(condition, PATIENCE, every=0.005)


class Gate:
    """Wraps a method so that each call waits for the test's leave."""

    def __init__(self, owner, name):
        self.arrivals = 0
        self._leave = threading.Semaphore(0)
        method = getattr(owner, name)

        def gated(*args, **kwargs):
            self.arrivals += 1
            assert self._leave.acquire(timeout=PATIENCE)
            return method(*args, **kwargs)

        setattr(owner, name, gated)

    def await_arrival(self, count=1):
        eventually(lambda: self.arrivals >= count)

    def let_pass(self, calls):
        self._leave.release(calls)

    def open(self):
        self.let_pass(100_000)
