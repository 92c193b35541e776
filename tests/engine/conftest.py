import pytest

from tests.checkpoints import write_checkpoint
from tests.engine.driving import start_engine


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def start():
    engines = []

    def start(model, **settings):
        engines.append(start_engine(model, **settings))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
