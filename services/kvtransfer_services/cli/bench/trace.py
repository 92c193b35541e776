"""`kvtransfer bench trace`."""

import json
import math
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kvtransfer.errors import ConfigError
from kvtransfer_services.cli.options import Json
from kvtransfer_services.router.scheduling.policy import POLICIES, policy_named


def trace(
    file: Annotated[Path, typer.Argument(help="Requests in Mooncake's JSON Lines format.")],
    prefill: Annotated[int, typer.Option(min=1, help="Prefill workers.")] = 8,
    decode: Annotated[int, typer.Option(min=1, help="Decode workers.")] = 8,
    cache_tokens: Annotated[int, typer.Option(min=0, help="In each worker's cache.")] = 3_000_000,
    prefill_rate: Annotated[float, typer.Option(help="Tokens/s of a prefill worker.")] = 10_000,
    hash_tokens: Annotated[int, typer.Option(min=1, help="Tokens for each of hash_ids.")] = 512,
    policy: Annotated[
        str | None, typer.Option(help=f"{', '.join(POLICIES)}. By default, each of them.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Replay a trace in simulated time through the router's policy and index."""
    from kvtransfer_services.bench.trace.reader import read_trace
    from kvtransfer_services.bench.trace.simulation import Scenario, simulate

    if not 1 <= prefill_rate < math.inf:
        raise ConfigError(f"--prefill-rate is {prefill_rate:g}; it must be 1 or more")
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
