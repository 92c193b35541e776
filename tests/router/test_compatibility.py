import pytest

from kvtransfer_services.router.compatibility import agreed_model


@pytest.mark.parametrize(
    ("reported", "agreed"),
    [
        ([], "llama/1@own"),
        (["llama/1@x", "llama/1@x", "llama/1@own"], "llama/1@own"),
        (["llama/1@x", "llama/1@y", "llama/1@y"], "llama/1@y"),
        (["llama/2@x", "llama/2@x", "llama/1@y"], "llama/1@y"),
        (["llama/2@x"], "llama/1@own"),
    ],
)
def test_the_agreed_model(reported, agreed):
    assert agreed_model("llama/1@own", reported) == agreed
