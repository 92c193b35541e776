import shutil
import socket
import threading
import warnings
from contextlib import ExitStack

import pytest

from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer_services.router.daemon import RouterServer
from kvtransfer_services.router.fleet import fleet
from kvtransfer_services.router.openai.tokenizer import Tokenizer
from kvtransfer_services.router.settings import TOKENIZER_FILES, RouterSettings
from tests.checkpoints import SMOLLM2
from tests.cluster import Router
from tests.router.fake_vllm import FakeVllm
from tests.router.fakes import FakeWorker
from tests.waiting import wait_until


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """SmolLM2 without its weights, which a router must not need."""
    folder = tmp_path_factory.mktemp("router") / "model"
    source = Checkpoint.open(SMOLLM2).download(TOKENIZER_FILES)
    return str(shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors")))


@pytest.fixture(scope="session")
def tokenizer(model):
    return Tokenizer(Checkpoint.open(model))


@pytest.fixture(scope="session")
def reference(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


class Stage(ExitStack):
    """Starts fake workers, and real routers in threads, and stops them."""

    def __init__(self, model):
        super().__init__()
        self._model = model

    def worker(self, role, **options):
        worker = FakeWorker(role, self._model, **options)
        self.callback(worker.server.stop)
        return worker

    def vllm(self, role, **options):
        return self.enter_context(FakeVllm(role, self._model, **options))

    def serve(self, **settings):
        """A router's port, and its settings."""
        settings = RouterSettings(**{"model": self._model, "shutdown_timeout": 0} | settings)
        server = RouterServer(settings)
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, server, "should_exit", True)
        return listener.getsockname()[1], settings

    def router(self, *workers, **settings):
        """Returns once it has heard of every worker."""
        for role in ("prefill", "decode"):
            settings.setdefault(role, [w.address for w in workers if w.role == role])
        port, settings = self.serve(**{"min_remote_tokens": 0} | settings)
        router = Router(f"http://127.0.0.1:{port}", *settings.trust.tokens[:1])
        self.enter_context(router.http)
        if key := settings.api_key:
            router.http.headers["Authorization"] = f"Bearer {key}"
        wait_until(lambda: "unknown" not in router.states())
        return router


@pytest.fixture
def stage(model, monkeypatch):
    monkeypatch.setattr(fleet, "REDIAL_INTERVAL", 0.05)
    monkeypatch.setattr(fleet, "LOOKUP_INTERVAL", 0.05)
    with Stage(model) as stage:
        yield stage


@pytest.fixture(scope="session")
def _shared(model):
    with Stage(model) as stage:
        prefill, decode = stage.worker("prefill"), stage.worker("decode")
        yield prefill, decode, stage.router(prefill, decode)


@pytest.fixture
def router(_shared):
    """A shared router with a worker of each role. Every test must leave them holding nothing."""
    *workers, router = _shared
    for worker in workers:
        worker.script = worker.hang_after = worker.error = None
        worker.fail_after = 0
        worker.requests.clear()
        worker.dropped.clear()
    yield router
    router.wait_until_idle()


@pytest.fixture
def prefill(_shared, router):
    return _shared[0]


@pytest.fixture
def decode(_shared, router):
    return _shared[1]


@pytest.fixture(scope="session")
def openai():
    """Imported late, so that the GPU suite can be collected on a machine without it."""
    import openai

    return openai


@pytest.fixture
def client(openai, router):
    # The client marks /v1/completions as deprecated.
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def records(monkeypatch):
    """What the name `workers.test` resolves to. With none, the lookup fails."""
    hosts, real = [], socket.getaddrinfo

    def getaddrinfo(host, *rest, **options):
        if host != "workers.test":
            return real(host, *rest, **options)
        if not (now := list(hosts)):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [found for each in now for found in real(each, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return hosts
