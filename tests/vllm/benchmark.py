"""Our connector beside NixlConnector: the time of the decode leg, and the CPU that idling takes.

Run `python -m tests.vllm.benchmark` in the environment that `make test-vllm` builds.
"""

import argparse
import json
import statistics
import time
from contextlib import suppress
from pathlib import Path

from kvtransfer_services.bench import network
from tests.checkpoints import SMOLLM2, random_prompt
from tests.vllm.instances import Instance, free_ports, started, tokens_of
from tests.waiting import wait_until

TOKENS, WARM_UP, IDLE_SECONDS = 1000, 3, 15
_QUEUED = "request_queue_time_seconds_sum"
_NIXL = {"kv_connector": "NixlConnector", "kv_connector_module_path": "tests.vllm.tuned_nixl"}


def instance(name, role):
    """Without a prefix cache, decode pulls the whole prompt each time."""
    options = ["--no-enable-prefix-caching"] if role == "kv_consumer" else []
    if name == "kvtransfer":
        return Instance(SMOLLM2, role, *options)
    side_channel = {"HOST": "127.0.0.1", "PORT": str(free_ports())}
    env = {f"VLLM_NIXL_SIDE_CHANNEL_{key}": value for key, value in side_channel.items()}
    env["NIXL_ROLE"] = role
    return Instance(SMOLLM2, role, *options, env=env, connector=_NIXL, num_threads=0)


def decode_leg(prefill, decode, prompt):
    """The seconds to the reply of one token, those of them before its step, and that token.

    The step takes far longer than the transfer, and differs more between two instances.
    """
    params, queued = prefill.prefill(prompt), decode.metric(_QUEUED)
    began = time.perf_counter()
    reply = decode.complete(prompt, max_tokens=1, kv_transfer_params=params)
    seconds = time.perf_counter() - began
    prefill.wait_idle()
    waited = wait_until(lambda: decode.metric(_QUEUED) - queued)
    return seconds, waited, tokens_of(reply)[0]


def cpu_seconds(server):
    """Of each thread in its processes, by the thread's folder and name."""
    threads = {}
    for stat in Path("/proc").glob("[0-9]*/task/*/stat"):
        with suppress(OSError):
            name, _, fields = stat.read_text().partition("(")[2].rpartition(")")
            if int(fields.split()[2]) == server.process.pid:  # Its process group.
                threads[stat, name] = int(stat.with_name("schedstat").read_text().split()[0]) / 1e9
    return threads


def idle_percents(servers):
    """Of one core: in all, and without the threads of gloo, which poll in any vLLM."""
    time.sleep(3)  # vLLM's own queues spin for a while after their last message.
    before = [cpu_seconds(server) for server in servers]
    time.sleep(IDLE_SECONDS)
    for server, then in zip(servers, before, strict=True):
        used = [(key[1], now - then.get(key, 0)) for key, now in cpu_seconds(server).items()]
        rest = [(name, seconds) for name, seconds in used if not name.startswith("gloo")]
        yield [round(sum(s for _, s in each) * 100 / IDLE_SECONDS, 2) for each in (used, rest)]


def quartiles(seconds):
    return [round(1000 * each, 1) for each in statistics.quantiles(seconds, n=4)]


def measure(pairs, repeats):
    prompt, legs, tokens = random_prompt(TOKENS), {name: [] for name in pairs}, set()
    for turn in range(WARM_UP + repeats):
        for name in list(pairs)[:: 1 if turn % 2 else -1]:
            *seconds, token = decode_leg(*pairs[name], prompt)
            legs[name].append(seconds)
            tokens.add(token)
    assert len(tokens) == 1, f"the answers differ: {tokens}"
    servers = [server for pair in pairs.values() for server in pair]
    idle = dict(zip(servers, list(idle_percents(servers)), strict=True))
    figures = {}
    for name, (prefill, decode) in pairs.items():
        loaded = decode.metric("external_prefix_cache_hits_total") / (WARM_UP + repeats)
        assert loaded >= TOKENS - 1, f"{name} loaded only {loaded} tokens of each prompt"
        whole, waits = zip(*legs[name][WARM_UP:], strict=True)
        figures[name] = {
            "decode_leg_ms_quartiles": quartiles(whole),
            "wait_for_kv_ms_quartiles": quartiles(waits),
            "idle_cpu_percent": [idle[prefill][0], idle[decode][0]],
            "idle_cpu_percent_without_gloo": [idle[prefill][1], idle[decode][1]],
        }
    pulls = pairs["kvtransfer"][1].metric("kvtransfer_pulls_total")
    assert pulls == WARM_UP + repeats, f"only {pulls} pulls were confirmed"
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=41)
    repeats = max(parser.parse_args().repeats, 2)
    network.isolate(None)
    names, roles = ("kvtransfer", "NixlConnector"), ("kv_producer", "kv_consumer")
    pairs = {name: [instance(name, role) for role in roles] for name in names}
    with started(*(server for pair in pairs.values() for server in pair)):
        print(json.dumps(measure(pairs, repeats)))


if __name__ == "__main__":
    main()
