"""What can befall a daemon. Each fault lasts for its block, and yields the counters that prove it.

A fault has bitten only once all of those have risen.
"""

import os
import re
import shutil
import signal
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from random import Random

from tests.chaos import relay
from tests.chaos.fleet import DATA_PORT, STORE_DATA_PORT, Daemon, Fleet
from tests.cluster import START_SECONDS, Process
from tests.hosts import HERE
from tests.load import Load
from tests.waiting import wait_until

_RELAY_PORT = 7199


@dataclass(frozen=True)
class Scene:
    fleet: Fleet
    load: Load
    victim: Daemon
    draw: Random


def _since_now(counter):
    before = counter()
    return lambda: counter() - before


def _missed(scene):
    """Counts the calls that the victim has failed, as its callers do."""
    fleet, role = scene.fleet, scene.victim.role
    if role == "router":
        return _since_now(lambda: scene.load.counts["broken by a stopped router"])
    if role == "store":  # Decode workers may be under a fault of their own.
        return _since_now(partial(fleet.total, "prefill", "store failures"))
    return _since_now(partial(fleet.total, "router", f"failovers_total {role}"))


def _listed(scene, *states):
    """Counts the workers of the victim's role that routers have in those states."""
    gauges = [router.read() for router in scene.fleet.roles["router"]]
    return sum(each[f"workers {scene.victim.role} {state}"] for each in gauges for state in states)


@contextmanager
def _stopped(scene, number, status):
    """It comes back on the same address."""
    victim, lives = scene.victim, scene.load.lives
    if victim.role in ("prefill", "decode"):
        wait_until(lambda: victim.read()["held"], START_SECONDS)
    elif victim.role == "router":
        wait_until(lambda: scene.load.open[victim.client], START_SECONDS)
        lives[victim.client] += 1
    victim.answers = False
    os.kill(victim.process.pid, number)
    yield
    victim.process.join(START_SECONDS)
    assert victim.process.exitcode == status, f"{victim.name} ended with {victim.process.exitcode}"
    victim.hasty ^= number == signal.SIGTERM and victim.role != "store"
    victim.start()
    if victim.role == "router":
        scene.fleet.await_ready("decode")
        lives[victim.client] += 1


@contextmanager
def kill(scene):
    missed = _missed(scene)
    with _stopped(scene, signal.SIGKILL, -signal.SIGKILL):
        yield [missed]


@contextmanager
def terminate(scene):
    """Every other drain gives up its work at once. One that finishes it may fail no call."""
    victim, missed = scene.victim, _missed(scene)
    if victim.role == "store" or (victim.hasty and victim.role != "prefill"):
        proofs = [missed]
    elif victim.role == "router":
        proofs = [lambda: victim.process.exitcode == 0]
    else:
        proofs = [partial(_listed, scene, "draining", "unreachable")]
    with _stopped(scene, signal.SIGTERM, 0):
        yield proofs


@contextmanager
def freeze(scene):
    victim, waiting = scene.victim, scene.load.open
    if victim.role == "router":  # Its clients only wait, until every one of them does.
        proofs = [lambda: waiting[victim.client] == waiting.total() > 0]
    elif victim.role == "store":
        proofs = [_missed(scene)]
    else:
        proofs = [_missed(scene), partial(_listed, scene, "unreachable")]
    victim.answers = False
    os.kill(victim.process.pid, signal.SIGSTOP)
    try:
        yield proofs
    finally:
        os.kill(victim.process.pid, signal.SIGCONT)
        victim.answers = True


@contextmanager
def _filtered(host, hooks):
    """Yields a count of the packets that the rules have met. This process's own are spared."""
    lines = ["table ip fault {"]
    for hook, rules in hooks.items():
        kind = "nat" if hook == "prerouting" else "filter"
        lines += [f"chain {hook} {{", f"type {kind} hook {hook} priority 0"]
        lines += [f"ip saddr {HERE} accept", f"ip daddr {HERE} accept", *rules, "}"]
    host.run("nft", "--file", "-", text="\n".join([*lines, "}", ""]))
    try:
        yield lambda: sum(map(int, re.findall(r"packets (\d+)", host.run("nft", "list ruleset"))))
    finally:
        host.run("nft", "delete table ip fault")


@contextmanager
def partition(scene):
    """From all the others, in one direction or in both."""
    missed, hooks = _missed(scene), scene.draw.choice([["input"], ["output"], ["input", "output"]])
    with _filtered(scene.victim.host, dict.fromkeys(hooks, ("counter drop",))) as dropped:
        yield [missed, dropped]


@contextmanager
def split(scene):
    """A decode worker from the prefill workers, while routers still see all as ready."""
    failed = _since_now(partial(scene.victim.total, "pulls peer_unavailable"))
    rules = [f"ip saddr {each.host.address} counter drop" for each in scene.fleet.roles["prefill"]]
    with _filtered(scene.victim.host, {"input": rules}) as dropped:
        yield [failed, dropped]


@contextmanager
def lose_packets(scene):
    rule = f"numgen random mod 100 < {scene.draw.randint(5, 30)} counter drop"
    with _filtered(scene.victim.host, {"input": [rule]}) as dropped:
        yield [lambda: dropped() >= 20]


@contextmanager
def _flipped(scene, part, failures):
    """To and from the victim's data port, by way of a relay on its host."""
    fleet, victim = scene.fleet, scene.victim

    def caught():
        if victim.role == "prefill":
            return fleet.total("decode", failures)
        if victim.role == "decode":  # Prefill workers and the store read its cache.
            return fleet.total("prefill", failures) + victim.total("store failures")
        return fleet.total("prefill", "store failures")

    port = STORE_DATA_PORT if victim.role == "store" else DATA_PORT
    arguments = victim.host.address, _RELAY_PORT, port, part, scene.draw.random()
    rules = {
        "prerouting": [f"tcp dport {port} redirect to :{_RELAY_PORT}"],
        "input": [f"iif eth0 tcp dport {port} reject with tcp reset"],  # Those made before.
    }
    with Process([*victim.host.enter, sys.executable, relay.__file__, *arguments]) as between:
        between.wait_for("listening")
        with _filtered(victim.host, rules):
            yield [_since_now(caught), lambda: between.output.count("!") >= 3]


def flip_kv(scene):
    return _flipped(scene, "kv", "pulls corrupt_data")


def flip_framing(scene):
    return _flipped(scene, "framing", "pulls failed")


@contextmanager
def fill_disk(scene):
    refused = _since_now(partial(scene.victim.total, "disk errors"))
    (ballast := scene.fleet.disk / "ballast").mkdir()
    for entry in (scene.fleet.disk / "store/entries").iterdir():  # Or eviction would make room.
        with suppress(FileNotFoundError):
            os.link(entry, ballast / entry.name)
    with suppress(OSError), (ballast / "zeros").open("wb", buffering=0) as zeros:
        while True:
            zeros.write(bytes(1 << 20))
    try:
        yield [refused]
    finally:
        shutil.rmtree(ballast)


LETHAL = (kill, terminate)
FAULTS = {
    "router": [*LETHAL, freeze],
    # So little KV is read from a decode worker that flip_kv would seldom meet any.
    "decode": [*LETHAL, freeze, partition, split, lose_packets, flip_framing],
    "prefill": [*LETHAL, freeze, partition, lose_packets, flip_kv, flip_framing],
    "store": [*LETHAL, freeze, partition, lose_packets, flip_kv, flip_framing, fill_disk],
}
