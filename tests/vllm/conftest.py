"""An instance takes most of a minute to start, so tests share them, each with its own prompts."""

import importlib.util
from contextlib import ExitStack

import pytest

from kvtransfer_services.store.daemon import StoreDaemon
from kvtransfer_services.store.settings import StoreSettings
from tests.checkpoints import SMOLLM2, write_checkpoint
from tests.store.servers import start_backend
from tests.store.stores import start
from tests.vllm.instances import Instance, started
from tests.vllm.models import MLA_OPTIONS, write_mla

if importlib.util.find_spec("vllm") is None:  # These import it.
    _NAMES = "compressed", "identity", "layouts", "overlap", "scheduler", "start", "state"
    _NAMES += ("checkpoints",)
    collect_ignore = [f"test_{name}.py" for name in _NAMES]

SMOL_OPTIONS = [
    *("--served-model-name", "smol", "--max-model-len", 2048),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
]


@pytest.fixture(scope="session")
def smol():
    """SmolLM2's prefill and decode in bfloat16, each with its rank in a process of its own."""
    apart = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    roles = "kv_producer", "kv_consumer"
    with started(*(Instance(SMOLLM2, role, *SMOL_OPTIONS, env=apart) for role in roles)) as pair:
        yield pair


@pytest.fixture(scope="session")
def half():
    """SmolLM2's decode in float16, which was not allowed to convert."""
    with Instance(SMOLLM2, "kv_consumer", *SMOL_OPTIONS, "--dtype", "float16") as decode:
        yield decode.ready()


@pytest.fixture(scope="session")
def mooncake_stores():
    """The addresses of two stores that share nothing but a Mooncake Store."""
    with ExitStack() as stack:
        backend = start_backend("mooncake", stack.enter_context).settings["backend"]
        options = "--memory", "64MiB", "--backend", backend, "--insecure"
        yield [start(stack.enter_context, *options)[1] for _ in range(2)]


@pytest.fixture(scope="session")
def mla(latent, mooncake_stores):
    """A small MLA model's prefill and decode. Prompts of 256 tokens or more reach the stores."""
    pairs = zip(("kv_producer", "kv_consumer"), mooncake_stores, strict=True)
    instances = [Instance(latent, r, *MLA_OPTIONS, store=s, store_timeout=60) for r, s in pairs]
    with started(*instances) as pair:
        yield pair


@pytest.fixture(scope="session")
def gqa(tmp_path_factory):
    """For engines that run no model: four layers of four KV heads."""
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4}
    return write_checkpoint("llama", tmp_path_factory.mktemp("gqa"), head_dim=32, **sizes)


@pytest.fixture(scope="session")
def latent(tmp_path_factory):
    return write_mla(tmp_path_factory.mktemp("latent"))


@pytest.fixture(params=["serial", "overlapped"])
def engine(request, gqa, opened):
    """Makes engines. Afterwards, none has a block in use or a lease."""
    from tests.vllm.engines import Engine

    made = []

    def make(model=gqa, **options):
        made.append(opened(Engine(model, overlapped=request.param == "overlapped", **options)))
        return made[-1]

    yield make
    for each in reversed(made):
        each.drain()


@pytest.fixture
def store(opened):
    return opened(StoreDaemon(StoreSettings(port=0, memory="64MiB"))).address
