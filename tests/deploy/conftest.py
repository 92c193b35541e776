import pytest

from tests.deploy.containers import Runtime
from tests.load import conversations


@pytest.fixture(scope="session")
def talks(model):
    return conversations(model, 12)


@pytest.fixture
def runtime(tmp_path):
    with Runtime(tmp_path) as runtime:
        yield runtime
