"""Strikes a loaded fleet in rounds, and checks it whenever a round has ended."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from tests.chaos.faults import FAULTS, LETHAL, Scene
from tests.chaos.fleet import PEER_TIMEOUT
from tests.waiting import wait_until

CLIENTS = 12
TRACKS = (("decode", "router"), ("prefill", "store"))
"""Each has one fault at a time, so faults overlap and a decode worker is always reachable."""
GROWTH = {"MiB": 24, "descriptors": 2 * CLIENTS, "threads": 2 * CLIENTS}
"""Pools of threads and connections keep the most that they ever needed at once."""
_BITE_SECONDS = 3 * PEER_TIMEOUT


class Storm:
    def __init__(self, fleet, load, seed):
        self._fleet, self._load, self._seed = fleet, load, seed
        self.struck, self.bitten = Counter(), Counter()
        """By role and fault."""
        self.samples = []
        """After each round, the resources of the first daemon of each role."""

    def round(self):
        with self._load.running(CLIENTS), ThreadPoolExecutor() as pool:
            list(pool.map(self._run_track, TRACKS))
        self._load.check()
        self._fleet.check_idle()
        self._fleet.check_logs()
        self.samples.append(sample(self._fleet))

    def _run_track(self, roles):
        """Growth shows only in a process that lives on, so the first of each pair is never
        ended, and the store only in the first round."""
        draw = Random(f"{self._seed} {len(self.samples)} {roles}")
        plan = []
        for role in roles:
            for fault in FAULTS[role]:
                times = 3 * (not self.samples) if role == "store" and fault in LETHAL else 1
                plan += [(role, fault)] * times
        draw.shuffle(plan)
        for role, fault in plan:
            daemons = self._fleet.roles[role]
            self.strike(fault, daemons[-1] if fault in LETHAL else draw.choice(daemons), draw)

    def strike(self, fault, victim, draw):
        self._load.check()
        began, linger = time.monotonic(), draw.uniform(0, PEER_TIMEOUT) * (fault not in LETHAL)
        with fault(Scene(self._fleet, self._load, victim, draw)) as proofs:
            deadline = time.monotonic() + _BITE_SECONDS
            while not (bit := all(proof() for proof in proofs)) and time.monotonic() < deadline:
                time.sleep(0.1)
            time.sleep(linger)
        healed = time.monotonic()
        self._await_recovery(victim)
        self.struck[victim.role, fault.__name__] += 1
        self.bitten[victim.role, fault.__name__] += bit
        print(
            f"{time.strftime('%T')} {fault.__name__} {victim.name} {'bit' if bit else 'missed'}, "
            f"lasted {healed - began:.1f} s, and was over after {time.monotonic() - healed:.1f} s"
        )

    def _await_recovery(self, victim):
        """Until KV moves through it again: no fault may leave a daemon shunned."""
        wait_until(victim.read, every=0.1)
        for role in {"router": ["decode"], "store": []}.get(victim.role, [victim.role]):
            self._fleet.await_ready(role)
        counter = {"router": "handoffs_total disaggregated", "decode": "tokens pulled"}
        before = victim.total(counter := counter.get(victim.role, "work"))
        wait_until(lambda: victim.total(counter) > before, every=0.1)


def sample(fleet):
    return {role: daemons[0].resources() for role, daemons in fleet.roles.items()}


def check_flat(before, after):
    grown = [
        f"{role}: {name} from {before[role][name]} to {after[role][name]}"
        for role in before
        for name, allowed in GROWTH.items()
        if after[role][name] > before[role][name] + allowed
    ]
    assert not grown, grown
