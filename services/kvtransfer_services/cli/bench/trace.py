"""`kvtransfer bench trace`."""

import json
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from pydantic import Field

from kvtransfer.settings import Count, Integer, Rate, Word
from kvtransfer_services.cli.options import Json
from kvtransfer_services.router.scheduling.policy import POLICIES, policy_named


def trace(
    file: Annotated[Path, "Requests in Mooncake's JSON Lines format."],
    /,
    prefill: Annotated[Count, Field(le=1 << 16), "Prefill workers."] = 8,
    decode: Annotated[Count, Field(le=1 << 16), "Decode workers."] = 8,
    cache_tokens: Annotated[Integer, "In each worker's cache."] = 3_000_000,
    prefill_rate: Annotated[Rate, Field(ge=1), "Tokens/s of a prefill worker."] = 10_000,
    hash_tokens: Annotated[Count, "Tokens for each of hash_ids."] = 512,
    policy: Annotated[Word | None, f"{', '.join(POLICIES)}. By default, each of them."] = None,
    as_json: Json = False,
) -> None:
    """Replay a trace in simulated time through the router's policy and index."""
    from kvtransfer_services.bench.trace import Scenario, read_trace, simulate

    policies = POLICIES if policy is None else {policy: policy_named(policy)}
    arrivals = read_trace(file, hash_tokens)
    scenario = Scenario(prefill, decode, cache_tokens, prefill_rate, hash_tokens)
    outcomes = {name: simulate(arrivals, scenario, each) for name, each in policies.items()}
    if as_json:
        figures = {name: asdict(outcome) for name, outcome in outcomes.items()}
        first = next(iter(figures))
        about = {"simulated": True, "cost_model": scenario.cost_model, "policy": first}
        print(json.dumps(about | figures[first] | {"policies": figures}))
        return
    print(f"A simulation of {len(arrivals):,} requests on {prefill}P{decode}D. No model ran.\n")
    print("policy       hit rate   skew  TTFT mean   TTFT p99  decode hit rate   skew")
    for name, outcome in outcomes.items():
        print(
            f"{name:12} {outcome.hit_rate:8.1%} {outcome.load_skew:6.2f} "
            f"{outcome.ttft_mean_s:8.2f} s {outcome.ttft_p99_s:8.2f} s "
            f"{outcome.decode_hit_rate:16.1%} {outcome.decode_load_skew:6.2f}"
        )
    print("", textwrap.fill(f"Cost model: {scenario.cost_model}", 80), sep="\n")
