"""python -m tests.simulation SCENARIO... [--seeds FIRST:STOP] [--bug NAME]... [--trace]

Prints a line of JSON for each scenario, or with --bug for each bug, and fails on any violation.
"""

import argparse
import gc
import json
import sys
import warnings
import zlib
from collections import Counter
from contextlib import nullcontext

import torch

from tests.simulation import clock, machine, network, world
from tests.simulation.bugs import BUGS
from tests.simulation.scenarios import ORDERS, SCENARIOS

_DEADLINE = 200


def _forget(time, wires):
    """End a run's coroutines now, or their clean-up would run in the middle of a later one."""
    time.tasks.clear(), wires.ports.clear(), wires.sockets.clear()
    wires.hook = None
    world.reset()
    gc.collect()
    machine.reset()


def explore(scenario, seeds, bug, show_trace):
    seen, digest, violation, runs = Counter(), 0, None, 0
    for runs, seed in enumerate(seeds, 1):  # noqa: B007
        time, wires = clock.Clock(f"{scenario} {seed}"), network.Network(faults=0)
        try:
            time.run(lambda seed=seed: SCENARIOS[scenario](seed), _DEADLINE)
        except clock.Violation as error:
            replay = f"python -m tests.simulation {scenario} --seeds {seed}:{seed + 1} --trace"
            violation = f"seed {seed}: {error}\nreplay it with: {replay}"
            violation += f" --bug {bug}" if bug else ""
        seen += wires.seen
        _forget(time, wires)
        digest = zlib.crc32("\n".join(time.trace).encode(), digest)
        if show_trace:
            print(*time.trace, sep="\n", file=sys.stderr)
        if violation:
            print(violation, file=sys.stderr)
            break
    report = {"scenario": scenario, "bug": bug, "runs": runs, "violation": violation}
    print(json.dumps(report | {"digest": digest, "seen": seen}, sort_keys=True), flush=True)
    return violation is None


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("scenarios", nargs="+", choices=SCENARIOS)
    parser.add_argument("--seeds", default=f"0:{ORDERS}")
    parser.add_argument("--bug", action="append", choices=BUGS)
    parser.add_argument("--trace", action="store_true")
    options, passed = parser.parse_args(), True
    seeds = range(*map(int, options.seeds.split(":")))
    torch.set_num_threads(1)
    gc.collect(), gc.freeze(), gc.disable()
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    sys.unraisablehook = lambda _: None  # That clean-up runs without locks, and proves nothing.
    for bug in options.bug or [None]:
        with BUGS[bug]() if bug else nullcontext():
            for scenario in options.scenarios:
                passed &= explore(scenario, seeds, bug, options.trace)
    return not passed


sys.exit(main())
