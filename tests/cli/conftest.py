import pytest

from tests.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_checkpoint("llama", tmp_path_factory.mktemp("model"))
