import pytest

from kvtransfer_services.router.policy import Candidate, agreed_model, least_loaded


def test_ties_for_the_least_load_rotate():
    candidates = [Candidate("a", 1), Candidate("b", 2), Candidate("c", 1)]
    assert [least_loaded(candidates, turn).address for turn in range(4)] == ["a", "c", "a", "c"]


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
