import os
from contextlib import ExitStack

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for name in [name for name in os.environ if name.startswith("KVTRANSFER_")]:
    del os.environ[name]


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.checkpoints import write_checkpoint  # Not every suite needs transformers.

    return write_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def model(llama):
    """For tests in which any model will do."""
    return llama


@pytest.fixture(params=["local", "ucx", "zmq"])
def transport(request):
    return request.param


@pytest.fixture
def opened():
    """Call it on a context manager, to have that closed after the test."""
    with ExitStack() as stack:
        yield stack.enter_context
