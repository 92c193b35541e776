"""Real SGLang servers, started through its command line as a user starts them."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from kvtransfer import Trust, WorkerClient
from tests.checkpoints import reference_tokens
from tests.cluster import metric_sum
from tests.vllm.instances import Server, free_ports, routing
from tests.waiting import wait_until

CHUNK = 96
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
PULLED = "kvtransfer_pull_tokens_total"
RADIX = "--disaggregation-decode-enable-radix-cache"
_LINKER = {"linker": "StoreLinker", "linker_module_path": "kvtransfer.integrations.sglang"}
LINKER = (
    *("--enable-unified-cache-external-linker", "--unified-cache-external-linker-backend"),
    *("dynamic", "--unified-cache-external-linker-config", json.dumps(_LINKER)),
)


class Instance(Server):
    """`sglang serve` on the CPU with our backend, whose options are the keywords.

    The role is "prefill" or "decode". With None it works alone. Call `ready` on it.
    """

    OPTIONS = (
        *("--device", "cpu", "--attention-backend", "torch_native", "--disable-overlap-schedule"),
        *("--max-total-tokens", 4096, "--context-length", 1024, "--max-running-requests", 16),
        "--sleep-on-idle",
    )
    ENVIRONMENT = (("SGLANG_USE_CPU_ENGINE", "1"), ("TORCHDYNAMO_DISABLE", "1"))

    def __init__(self, model, role, *options, env=None, backend="kvtransfer", **settings):
        port = free_ports()
        self.model, self.kv_port, self._trust = model, port + 2, Trust(settings.get("token"))
        arguments = "serve", "--model-path", model, "--host", "127.0.0.1", "--port", port
        arguments += "--nccl-port", port + 1, "--disaggregation-bootstrap-port", self.kv_port
        arguments += "--enable-metrics", "--enable-cache-report", *self.OPTIONS, *options
        if role:
            arguments += "--disaggregation-mode", role, "--disaggregation-transfer-backend", backend
        if role == "decode" and RADIX not in options:
            arguments += "--disaggregation-decode-retraction-backup", "cpu_tensor"
        if "store" in settings:
            arguments += LINKER
        env = {"SGLANG_HOST_IP": "127.0.0.1", **dict(self.ENVIRONMENT), **(env or {})}
        env |= {f"KVTRANSFER_{name.upper()}": str(value) for name, value in settings.items()}
        super().__init__(port, "sglang.cli.main", *arguments, env=env)

    def generate(self, prompt, count=12, **fields):
        """Post a greedy request to SGLang's own route, whose reply has token ids."""
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        return self.http.post(
            "/generate", json={"input_ids": prompt, "sampling_params": sampling} | fields
        )

    def tokens(self, prompt, **fields):
        return tokens_of(self.generate(prompt, **fields))

    def room(self):
        """The fields that put a request in a new room of this instance."""
        at = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.kv_port}
        return at | {"bootstrap_room": random.randrange(1, 1 << 63)}

    def metric(self, name, **labels):
        return metric_sum(self.http, f"sglang:{name}", labels)

    def info(self):
        with WorkerClient(f"127.0.0.1:{self.kv_port}", trust=self._trust) as client:
            return client.describe()

    def wait_idle(self, timeout=20):
        """No page is in use and no lease remains. SGLang flushes only a pool that is at rest."""
        wait_until(lambda: not ((info := self.info()).blocks_in_use or info.leases), timeout)
        wait_until(lambda: self.http.post("/flush_cache").status_code == 200, timeout)


def tokens_of(response):
    assert response.status_code == 200, response.text
    return response.json()["output_ids"]


def both_legs(prefill, decode, prompt, **fields):
    """Send a request to both at once, as SGLang's router does. Returns decode's response."""
    fields = prefill.room() | fields
    with ThreadPoolExecutor(1) as client:
        first = client.submit(prefill.generate, prompt, **fields)
        response = decode.generate(prompt, **fields)
        assert first.result().status_code == 200, first.result().text
    return response


class GpuInstance(Instance):
    """With SGLang's own attention in Triton, and its scheduler that overlaps with the device."""

    OPTIONS = (
        *("--attention-backend", "triton", "--sampling-backend", "pytorch"),
        *("--max-total-tokens", 65_536, "--context-length", 8192, "--max-running-requests", 32),
        *("--cuda-graph-backend-prefill", "disabled", "--cuda-graph-max-bs-decode", 4),
        *("--mem-fraction-static", 0.9, "--max-mamba-cache-size", 128),
    )
    ENVIRONMENT = ()


@contextmanager
def routed(prefill, decode, *options, token=None):
    """Our router, which disaggregates even the shortest prompt."""
    options, env = ("--min-remote-tokens", 0, *options), token and {"KVTRANSFER_TOKEN": token}
    with routing(decode.model, prefill, decode, *options, env=env) as router:
        wait_until(lambda: "waiting" not in router.states())
        yield router


def check_answer(model, prompt, answer):
    """Returns how many tokens moved, once the answer has proved to be transformers'."""
    assert answer["choices"][0]["token_ids"] == reference_tokens(model, prompt, 12)
    assert answer["kv_transfer"]["route"] == "disaggregated"
    return answer["kv_transfer"]["tokens"]


@contextmanager
def sglang_router(prefill, decode):
    port = free_ports()
    options = [
        *("--pd-disaggregation", "--prefill", prefill.url, prefill.kv_port, "--decode", decode.url),
        *("--host", "127.0.0.1", "--port", port, "--worker-startup-check-interval", 1),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", port + 1),
    ]
    with Server(port, "sglang_router.launch_router", *options) as router:
        yield router.ready()
