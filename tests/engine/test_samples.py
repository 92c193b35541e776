"""Several samples of one prompt, and a sample that another engine began."""

from collections import defaultdict
from dataclasses import replace

import pytest

from kvtransfer.client import Sampling, Step
from kvtransfer.errors import InvalidRequestError
from kvtransfer.keys import Prompt
from kvtransfer_services.engine import runner
from tests.checkpoints import random_prompt
from tests.engine.driving import PATIENCE, Gate, collect, eventually, generate, greedy

RANDOM = replace(greedy(12), temperature=1.0, seed=3, sample=2)


def steps_by_sample(job, endings):
    steps = defaultdict(list)
    while endings:
        event = job.wait(PATIENCE)
        assert event, "the job stalled"
        if isinstance(event, Step):
            steps[event.sample].append(event)
            endings -= bool(event.finish_reason)
    return steps


def tokens_of(steps):
    return {sample: [step.tokens[0] for step in steps[sample]] for sample in steps}


def answers(job, endings):
    return tokens_of(steps_by_sample(job, endings))


def apart(engine, prompt, sampling, n):
    """What each sample gives as a request of its own, with no cache to draw on."""
    return {
        sample: generate(
            engine, [Prompt(prompt, salt=f"{sample}")], replace(sampling, sample=sample)
        )[0]
        for sample in range(sampling.sample, sampling.sample + n)
    }


@pytest.mark.parametrize("length", [1, 47, 48, 49])
def test_samples_share_one_prefill_and_its_blocks(length, llama, device, start):
    engine, prompt = start(llama, device=device, max_num_batched_tokens=20), random_prompt(length)
    step, used = engine.runner.step, []
    engine.runner.step = lambda spans: used.append(engine.pool.in_use) or step(spans)
    together = answers(engine.submit(prompt, RANDOM, n=4), 4)
    assert (engine.prompt_tokens_computed, engine.pool.in_use) == (length, 0)
    assert max(used) == length // 16 + 4 * -(-(length % 16 + 11) // 16)
    assert together == apart(engine, prompt, RANDOM, 4)
    assert len(set(map(tuple, together.values()))) == 4


@pytest.mark.parametrize("room", [{"max_num_seqs": 2}, {"num_blocks": 4}], ids=str)
def test_samples_that_do_not_fit_together_take_turns(room, llama, start):
    engine, prompt = start(llama, **room), random_prompt(40)
    together = answers(engine.submit(prompt, RANDOM, n=5), 5)
    assert 40 < engine.prompt_tokens_computed <= 40 + 4 * 8
    assert together == apart(engine, prompt, RANDOM, 5)
    assert engine.pool.in_use == 0


def test_logits_are_made_a_few_rows_at_a_time(llama, start, monkeypatch):
    engine, prompt, sampling = start(llama), random_prompt(20), replace(RANDOM, max_tokens=2)
    [whole] = steps_by_sample(engine.submit(prompt, sampling, prompt_logprobs=0), 1).values()
    expected, logits, rows = apart(engine, prompt, sampling, 7), engine.runner.model.logits, []
    engine.runner.model.logits = lambda hidden: rows.append(len(hidden)) or logits(hidden)
    monkeypatch.setattr(runner, "_LOGIT_ROWS", 3)
    steps = steps_by_sample(engine.submit(prompt, sampling, n=7, prompt_logprobs=0), 7)
    assert tokens_of(steps) == expected
    scores = [[each.logprob for each in first.prompt_logprobs] for first, _ in (steps[8], whole)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)
    assert max(rows) == 3


def test_samples_outlive_a_first_that_stops_at_once_and_all_have_the_scores(llama, start):
    engine, prompt = start(llama), random_prompt(20)
    [[stop, *_]] = generate(engine, [prompt], RANDOM)
    sampling = replace(RANDOM, stop_token_ids=[stop])
    steps = steps_by_sample(engine.submit(prompt, sampling, n=3, prompt_logprobs=0), 3)
    tokens = tokens_of(steps)
    assert tokens == apart(engine, prompt, sampling, 3)
    assert len(tokens[2]) == 1 < len(tokens[3])
    assert [len(steps[sample][0].prompt_logprobs) for sample in steps] == [19] * 3


def test_one_sample_can_be_dropped_and_closing_ends_them_all(llama, start):
    engine, prompt = start(llama), random_prompt(20)
    expected, gate = apart(engine, prompt, RANDOM, 2), Gate(engine.runner, "step")
    job = engine.submit(prompt, RANDOM, n=2)
    gate.let_pass(1)
    gate.await_arrival(2)
    job.drop(2)
    gate.let_pass(11)
    assert answers(job, 1) == {2: expected[2][:2], 3: expected[3]}
    job = engine.submit(prompt, RANDOM, n=3)
    gate.let_pass(1)
    gate.await_arrival(14)
    job.close()
    gate.let_pass(1)
    eventually(lambda: engine.pool.in_use == 0)


def test_another_engine_resumes_an_answer_at_any_token(llama, start):
    """The bias makes penalties and min_tokens decide most tokens."""
    prompt, bias = random_prompt(20), {5: 12.0, 6: 12.0, 7: 12.0, 9: 30.0}
    penalties = {"frequency_penalty": 2.0, "presence_penalty": 1.0, "repetition_penalty": 1.1}
    sampling = replace(RANDOM, logit_bias=bias, stop_token_ids=[9], min_tokens=10, **penalties)
    for each, end in ((sampling, "stop"), (replace(sampling, min_tokens=12), "length")):
        whole, reason = collect(start(llama).submit(prompt, each))
        assert (len(whole), reason) == (each.min_tokens + (end == "stop"), end)
        other = start(llama)
        for done in range(1, len(whole)):
            job = other.submit(prompt, each, generated=whole[:done])
            assert collect(job) == (whole[done:], end)


def test_a_resumed_request_counts_only_its_prompt_as_cached(llama, start):
    engine, prompt = start(llama), random_prompt(20)
    [whole] = generate(engine, [prompt], greedy(20))
    job = engine.submit(prompt, greedy(20), generated=whole[:15])
    assert job.wait(PATIENCE).cached == 32
    assert job.wait(PATIENCE).cached_tokens == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n is 0"),
        ({"n": 129}, "n is 129"),
        ({"generated": [1, 2, 3]}, r"3 tokens and has already ended \(length\)"),
        ({"generated": [1, 9]}, r"2 tokens and has already ended \(stop\)"),
        ({"generated": [258]}, "the answer so far has token id 258"),
    ],
)
def test_what_cannot_be_sampled_is_refused(options, message, llama, start):
    with pytest.raises(InvalidRequestError, match=message):
        start(llama).submit([1], Sampling(max_tokens=3, stop_token_ids=[9]), **options)
