"""Drive an engine from a test."""

import time

from kvtransfer.client import Sampling, Step
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.settings import EngineSettings

PATIENCE = 60


def start_engine(model, **settings):
    """Every slot of its pool starts as NaN, so reading one that was never written shows."""
    defaults = {"device": "cpu", "dtype": "float32", "num_blocks": 64}
    engine = Engine(EngineSettings(model=model, **defaults | settings))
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
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
