"""Real vLLM servers, started through its command line as a user starts them."""

import base64
import json
import os
import random
import socket
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import cycle

import httpx

from kvtransfer import Ticket
from tests.cluster import Process, Program, Router, environment, metric_sum
from tests.waiting import wait_until

START_SECONDS = 600
_PORTS = 40
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
_FIRSTS = range(20_000, 32_000, _PORTS)
_turns = cycle(random.SystemRandom().sample(_FIRSTS, len(_FIRSTS)))


def free_ports():
    """The first of some free ports in a row, below those that the system hands out.

    They take turns, so that a server has long bound its own before they come again.
    """
    while True:
        first = next(_turns)
        with suppress(OSError), ExitStack() as probes:
            for port in range(first, first + _PORTS):
                probes.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


class Server(Process):
    """A module that serves OpenAI's API. Leaving its block kills it."""

    PYTHON = sys.executable

    def __init__(self, port, module, *arguments, env=None):
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        command = [self.PYTHON, "-m", module, *arguments]
        super().__init__(command, environment(**ENVIRONMENT | (env or {})))

    def __exit__(self, *_):
        """Without printing its output, which would bury the benchmark's figures."""
        self.kill()
        self.http.close()
        self._folder.cleanup()

    def settle(self):
        """Wait until it listens or has failed. That is far cheaper than failed requests."""
        wait_until(lambda: self.process.poll() is not None or self._listens(), START_SECONDS, 0.1)

    def ready(self):
        def healthy():
            self.check_running()
            with suppress(httpx.TransportError):
                return self.http.get("/health").status_code == 200
            return False

        self.settle()
        wait_until(healthy, START_SECONDS)
        return self

    def _listens(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.http.base_url.port))

    def send_signal(self, number):
        """To all of its processes."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def post(self, prompt, **fields):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 12, "ignore_eos": True}
        return self.http.post("/v1/completions", json=body | {"return_token_ids": True} | fields)

    def complete(self, prompt, **fields):
        """A greedy completion, with its token ids."""
        response = self.post(prompt, **fields)
        assert response.status_code == 200, f"{response.text}\n{self.output[-8000:]}"
        return response.json()


class Instance(Server):
    """`vllm serve` on the CPU with our connector, whose options are the keywords.

    With a role of None it has no connector. Call `ready` on it.
    """

    PYTHON = os.environ.get("VLLM_PYTHON", sys.executable)
    OPTIONS = (
        *("--enforce-eager", "--gpu-memory-utilization", 0.01, "--max-model-len", 1024),
        *("--max-num-seqs", 16, "--kv-cache-memory-bytes", 128 << 20),
    )
    ENVIRONMENT = (("VLLM_ENABLE_V1_MULTIPROCESSING", "0"),)  # The rank is in the API's process.

    def __init__(self, model, role, *options, env=None, connector=None, **extra):
        port = free_ports()
        self.model, self.kv_port = model, port + 1
        config = {
            "kv_connector": "KVTransferConnector",
            "kv_connector_module_path": "kvtransfer.integrations.vllm",
            "kv_role": role,
            "kv_port": self.kv_port,
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": extra,
        }
        arguments = "serve", model, "--host", "127.0.0.1", "--port", port
        arguments += "--enable-prompt-tokens-details", *self.OPTIONS, *options
        if role:
            arguments += "--kv-transfer-config", json.dumps(config | (connector or {}))
        env = dict(self.ENVIRONMENT) | (env or {})
        super().__init__(port, "vllm.entrypoints.cli.main", *arguments, env=env)

    def prefill(self, prompt, **fields):
        """The first leg. Returns what the second takes as `kv_transfer_params`."""
        fields |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        return self.complete(prompt, **fields)["kv_transfer_params"]

    def warm(self, prompt, **fields):
        """The tokens of this instance alone, once it has the prompt in its prefix cache."""
        self.complete(prompt, **fields | {"max_tokens": 1})
        return tokens_of(self.complete(prompt, **fields))

    def metric(self, name, **labels):
        return metric_sum(self.http, f"vllm:{name}", labels)

    def saved_tokens(self):
        """How many it has put in its store."""
        self.complete([1], max_tokens=1)  # Counters move with the engine's steps.
        return self.metric("kvtransfer_store_tokens_total", direction="saved")

    @contextmanager
    def saving(self, tokens):
        """The block's requests save so many tokens in all. Saves outlast their requests."""
        before = self.saved_tokens()
        yield
        wait_until(lambda: self.saved_tokens() == before + tokens)

    def wait_idle(self, timeout=20):
        """No block is in use and no lease remains. The default is less than a lease's life."""
        names = "kv_cache_usage_perc", "kvtransfer_leases", "num_requests_waiting"
        wait_until(lambda: not any(map(self.metric, names)), timeout)


class GpuInstance(Instance):
    """Instances share one GPU, so give each a `pool` unless it starts while the others rest."""

    OPTIONS = ("--max-model-len", 8192, "--max-num-seqs", 32)
    ENVIRONMENT = ()

    def __init__(self, model, role, *options, pool="1G", **named):
        sized = ["--gpu-memory-utilization", 0.02, "--kv-cache-memory-bytes", pool] if pool else []
        super().__init__(model, role, *sized, *options, **named)


@contextmanager
def started(*servers):
    """They start side by side."""
    with ExitStack() as stack:
        for server in servers:
            stack.enter_context(server)
        yield [server.ready() for server in servers]


def tokens_of(reply):
    return reply["choices"][0]["token_ids"]


def handoff_of(reply):
    return reply["kv_transfer_params"]["kv_transfer"]


def with_sources(params, **changes):
    """The same parameters, with those changes to each source of their ticket."""
    ticket = Ticket.from_bytes(base64.b64decode(params["ticket"]))
    ticket = replace(ticket, sources=tuple(replace(each, **changes) for each in ticket.sources))
    return params | {"ticket": base64.b64encode(bytes(ticket)).decode()}


def address_of(worker):
    return f"{worker.url}?kv_port={worker.kv_port}"


@contextmanager
def routing(model, prefill, decode, *options, env=None):
    """Our router, once it has heard from both."""
    listed = "--prefill", address_of(prefill), "--decode", address_of(decode)
    with Program("router", "--model", model, "--port", 0, *listed, *options, env=env) as program:
        token = (env or {}).get("KVTRANSFER_TOKEN")
        router = Router(program.wait_for(r"serving on (\S+)\n")[1], token)
        router.program = program
        with router.http:
            wait_until(
                lambda: {"unknown", "unreachable"}.isdisjoint(router.states() or ["unknown"])
            )
            yield router


@contextmanager
def vllm_router(prefill, decode):
    port = free_ports()
    options = [
        *("--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url),
        *("--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", port + 1),
        *("--policy", "round_robin", "--worker-startup-check-interval", 1),
    ]
    with Server(port, "vllm_router.launch_router", *options) as router:
        yield router.ready()
