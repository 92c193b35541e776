"""Prefill and decode against transformers. Both run in this process, in turns."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from statistics import median

from kvtransfer_services.bench.engine.peer import Peer
from kvtransfer_services.bench.engine.subject import (
    Figures,
    generate,
    hardware,
    new_prompt,
    prepared,
)
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.settings import EngineSettings

_NEW_TOKENS = 32


@contextmanager
def _rivals(settings: EngineSettings, tokens: int) -> Iterator[tuple[Engine, Peer]]:
    with prepared(settings, tokens) as settings, closing(Engine(settings)) as engine:
        yield engine, Peer(settings, like=engine.runner.model.embed_tokens.weight)


def prefill(settings: EngineSettings, tokens: int, repeats: int) -> Figures:
    with _rivals(settings, tokens) as (engine, peer):
        prompts = [new_prompt(engine, tokens) for _ in range(1 + repeats)]
        pairs = [(generate(engine, [prompt], 1), peer.prefill(prompt)) for prompt in prompts]
    ours, theirs = map(median, zip(*pairs[1:], strict=True))
    return {
        "hardware": hardware(engine.cache.device),
        "tokens": tokens,
        "ms": ours * 1e3,
        "transformers_ms": theirs * 1e3,
        # Neighbours in time suffer alike from a busy machine.
        "speedup": median(peer_time / our_time for our_time, peer_time in pairs[1:]),
    }


def decode(
    settings: EngineSettings, tokens: int, repeats: int, batches: tuple[int, int], compiled: bool
) -> Figures:
    """`batches` are ours and the peer's."""
    ours, theirs = [], {}
    with _rivals(settings, batches[0] * (tokens + _NEW_TOKENS)) as (engine, peer):
        prompts = [new_prompt(engine, tokens) for _ in range(max(batches))]
        # From now on the prefix cache leaves little but decode.
        generate(engine, prompts[: batches[0]], 1)
        for name, options in peer.settings(compiled):
            times = []
            for _ in range(1 + repeats):
                ours.append(generate(engine, prompts[: batches[0]], _NEW_TOKENS))
                times.append(peer.decode(prompts[: batches[1]], _NEW_TOKENS, options))
            rate = batches[1] * _NEW_TOKENS / median(times[1:])
            theirs[f"transformers_{name}_tokens_per_s"] = rate
    rate = batches[0] * _NEW_TOKENS / median(ours[1:])
    return {
        "hardware": hardware(engine.cache.device),
        "tokens": tokens,
        "batch": batches[0],
        "transformers_batch": batches[1],
        "tokens_per_s": rate,
        **theirs,
        "speedup": rate / max(theirs.values()),
    }
