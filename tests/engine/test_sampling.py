import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvtransfer.client import Sampling
from kvtransfer_services.engine.request import Request
from kvtransfer_services.engine.sampling import sample

LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.2, 0.0, 1.7, -3.0, 0.8])


def draws(logits, count, **fields):
    sampling = Sampling(**{"temperature": 1.0, "seed": 1} | fields)
    return [int(sample(logits, Request([0] * at), sampling)) for at in range(count)]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.5, 100, 1.0), (2.0, 3, 1.0), (1.0, 0, 0.7), (1.5, 4, 0.8), (1.0, 0, 1e-9)],
)
def test_draws_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(temperature)(None, LOGITS[None])
    scores = TopKLogitsWarper(top_k or len(LOGITS))(None, scores)
    expected = TopPLogitsWarper(top_p)(None, scores)[0].softmax(dim=0)
    count = 2000
    tokens = draws(LOGITS, count, temperature=temperature, top_k=top_k, top_p=top_p)
    seen = torch.tensor(tokens).bincount(minlength=len(LOGITS)) / count
    deviation = (expected * (1 - expected) / count).sqrt()
    assert ((seen - expected).abs() <= 4 * deviation).all()


def test_draws_depend_on_seed_sample_and_position_alone(device):
    flat = torch.zeros(50_000)
    first = draws(flat, 20)
    assert len(set(first)) == 20
    assert draws(flat.to(device), 20) == first
    for other in ({"seed": 2}, {"seed": -(2**63)}, {"sample": 1}):
        assert not set(draws(flat, 20, **other)) & set(first)


@pytest.mark.parametrize("temperature", [0.0, 1e-300])
def test_no_temperature_is_greedy(temperature, device):
    assert draws(LOGITS.to(device), 5, temperature=temperature) == [1] * 5
