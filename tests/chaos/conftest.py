import pytest

from tests.chaos.fleet import Fleet
from tests.checkpoints import write_checkpoint
from tests.load import conversations


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """An entry of its KV takes 512 KiB."""
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 64}
    return write_checkpoint("llama", tmp_path_factory.mktemp("model"), **sizes)


@pytest.fixture(scope="session")
def talks(model):
    return conversations(model, 64)


@pytest.fixture(scope="module")
def fleet(model, tmp_path_factory):
    with Fleet(model, tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.start()
        yield fleet
