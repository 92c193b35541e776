import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvtransfer.client import Sampling
from kvtransfer.errors import InvalidRequestError
from kvtransfer_services.engine.request import Request
from kvtransfer_services.engine.sampling import sample, score

LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.2, 0.0, 1.7, -3.0, 0.8])


def draws(logits, count, **fields):
    sampling = Sampling(**{"temperature": 1.0, "seed": 1} | fields)
    return sample(logits.expand(count, -1), [Request([0] * at, sampling) for at in range(count)])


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


def test_a_draw_is_the_same_in_any_company(device):
    logits = torch.randn(5, 300, generator=torch.Generator().manual_seed(0)).to(device)
    kinds = [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}, {}, {"top_k": 90, "top_p": 0.9}]
    for seed in range(20):
        requests = [Request([1], Sampling(**{"temperature": 1, "seed": seed} | k)) for k in kinds]
        alone = [sample(logits[[row]], [request])[0] for row, request in enumerate(requests)]
        assert sample(logits, requests) == alone


@pytest.mark.parametrize("shift", [0, -5])
def test_penalties_and_bias_follow_their_definitions(shift, device):
    """OpenAI's formula, after transformers' repetition penalty."""
    presence, frequency, repetition, bias = 0.4, 0.15, 1.3, {2: 2.5, 1: -0.5}
    sampling = Sampling(
        presence_penalty=presence,
        frequency_penalty=frequency,
        repetition_penalty=repetition,
        logit_bias=bias,
    )
    request, logits = Request([5, 5, 0], sampling), LOGITS + shift
    for _ in range(60):
        scores = logits + torch.tensor([bias.get(token, 0) for token in range(len(logits))])
        seen = torch.tensor([request.tokens])
        scores = RepetitionPenaltyLogitsProcessor(repetition)(seen, scores[None])[0]
        times = torch.tensor([request.tokens[3:].count(token) for token in range(len(logits))])
        scores -= times * frequency + (times > 0) * presence
        request.tokens += sample(logits[None].to(device), [request])
        assert request.tokens[-1] == scores.argmax()
    assert len(set(request.tokens[3:])) >= 6


def test_logprobs_give_the_rank_and_as_many_alternatives_as_each_row_asks(device):
    expected = LOGITS.log_softmax(dim=0).tolist()
    none, two, every = score(LOGITS.expand(3, -1).to(device), [6, 1, 3], [0, 2, 20])
    assert [each.rank for each in (none, two, every)] == [8, 1, 3]
    assert (none.logprob, none.top) == (pytest.approx(expected[6]), {})
    assert two.top == pytest.approx({1: expected[1], 5: expected[5]})
    assert list(every.top) == [1, 5, 3, 7, 0, 4, 2, 6]


@pytest.mark.parametrize(
    "field",
    [
        {"presence_penalty": 2.1},
        {"frequency_penalty": float("nan")},
        {"repetition_penalty": 0},
        {"logit_bias": {-1: 0}},
        {"logit_bias": {1: 101}},
        {"logprobs": 21},
    ],
)
def test_a_value_out_of_range_is_refused_by_name(field):
    with pytest.raises(InvalidRequestError, match=f"{next(iter(field))} is"):
        Sampling(**field)
