from dataclasses import replace

import pytest
import torch

from kvtransfer.client import Sampling, Step
from kvtransfer.errors import InvalidRequestError, KVTransferError
from kvtransfer_services.engine.engine import Computed
from tests.checkpoints import random_prompt, reference_logits, reference_tokens, write_checkpoint
from tests.engine.driving import PATIENCE, Gate, collect, eventually, generate, greedy

PROMPT = random_prompt(20)


@pytest.mark.parametrize("family", ["llama", "deepseek_v2", "deepseek_v3"])
def test_batched_and_chunked_tokens_equal_transformers(family, device, start, tmp_path):
    model = write_checkpoint(family, tmp_path)
    prompts = [random_prompt(length) for length in (1, 15, 16, 17, 100, 33)]
    expected = [reference_tokens(model, prompt, 10) for prompt in prompts]
    for budget in (1, 7, 2048):
        engine = start(model, device=device, max_num_batched_tokens=budget, max_num_seqs=4)
        assert generate(engine, prompts, greedy(10)) == expected
        assert engine.prompt_tokens_computed == sum(map(len, prompts))
        assert engine.pool.in_use == 0


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_preemption_changes_no_token(temperature, llama, device, start):
    prompts = [random_prompt(10, seed) for seed in range(3)]
    sampling = replace(greedy(80), temperature=temperature, top_p=0.9, seed=5)
    engine = start(llama, device=device, num_blocks=6)
    alone = [generate(engine, [prompt], sampling)[0] for prompt in prompts]
    assert engine.scheduler.preemptions == 0
    gate = Gate(engine.runner, "step")
    jobs = [engine.submit(prompt, sampling) for prompt in prompts]
    gate.open()
    assert [collect(job)[0] for job in jobs] == alone
    assert engine.scheduler.preemptions > 0
    assert engine.pool.in_use == 0


def test_a_request_that_is_preempted_while_it_is_scored_scores_each_token_once(llama, start):
    engine, prompt = start(llama, num_blocks=8, max_num_batched_tokens=3), random_prompt(90)
    gate = Gate(engine.scheduler, "admit")
    older = engine.submit([1] * 15, greedy(40))
    scored = engine.submit(prompt, greedy(1), prompt_logprobs=0)
    gate.open()
    while not isinstance(step := scored.wait(PATIENCE), Step):
        assert step is not None
    expected = reference_logits(llama, prompt).log_softmax(dim=-1)[range(89), prompt[1:]]
    assert [each.logprob for each in step.prompt_logprobs] == pytest.approx(expected, abs=1e-4)
    assert (engine.scheduler.preemptions, len(collect(older)[0])) == (1, 40)
    assert step.cached_tokens == 0  # What it found on its return, it had computed itself.


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "dtype"), [("qwen2", "float32"), ("deepseek_v3", "bfloat16")])
def test_decode_steps_replay_graphs_that_compute_what_eager_steps_do(
    family, dtype, start, tmp_path
):
    engine = start(write_checkpoint(family, tmp_path), device="cuda", dtype=dtype, max_num_seqs=8)
    prompts, graphs = [random_prompt(length) for length in (1, 40, 100)], engine.runner.graphs
    forward, errors = graphs.forward, []

    def compared(spans):
        replayed = forward(spans).float()
        eager = engine.runner.model.forward(engine.runner._batch_of(spans)).float()
        errors.extend(((replayed - eager).norm(dim=1) / eager.norm(dim=1)).tolist())
        return replayed.to(getattr(torch, dtype))

    graphs.forward = compared
    generate(engine, prompts, greedy(20))
    assert len(errors) >= 3 * 17
    assert max(errors) < (1e-5 if dtype == "float32" else 0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v2", "phi3small"])
def test_activation_memory_does_not_grow_with_the_prompt(family, start, tmp_path):
    model = write_checkpoint(family, tmp_path, max_position_embeddings=1 << 16)
    engine, peaks = start(model, device="cuda", num_blocks=2100, max_num_seqs=1), []
    for length in (8192, 8192, 32_768):
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        generate(engine, [random_prompt(length, seed=len(peaks))], greedy(2))
        peaks.append(torch.cuda.max_memory_allocated() - resting)
    # Only the tokens' addresses grow.
    assert peaks[2] - peaks[1] < 32 * 32_768


def test_requests_without_a_seed_differ(llama, start):
    first, second = generate(start(llama), [PROMPT, PROMPT], replace(greedy(12), temperature=1.0))
    assert first != second


def test_stopping(start, llama, tmp_path):
    tokens = reference_tokens(llama, PROMPT, 12)
    eos = tokens[4]
    assert tokens.index(eos) == 4
    engine = start(write_checkpoint("llama", tmp_path, eos_token_id=eos), max_model_len=32)

    def run(**fields):
        return collect(engine.submit(PROMPT, Sampling(**fields)))

    assert run() == run(min_tokens=4) == run(max_tokens=5) == (tokens[:5], "stop")
    assert run(ignore_eos=True) == (tokens, "length")
    assert run(max_tokens=2) == (tokens[:2], "length")
    assert run(ignore_eos=True, stop_token_ids=[tokens[0]]) == (tokens[:1], "stop")
    held_back, reason = run(min_tokens=5, max_tokens=5)
    assert (held_back[:4], reason) == (tokens[:4], "length")
    assert held_back[4] != eos


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ([], Sampling(), "0 tokens"),
        ([1, 258], Sampling(), "token id 258.*vocabulary has 258"),
        ([1], Sampling(stop_token_ids=[999]), "stop_token_ids has token id 999"),
        ([1], Sampling(logit_bias={258: 1}), "logit_bias has token id 258"),
        ([1] * 65, None, "65 tokens.*64.*--num-blocks"),
        ([1] * 64, Sampling(), "64 tokens.*up to 1,.*64"),
        ([1] * 60, Sampling(max_tokens=5), "60 tokens.*up to 5,.*64"),
        ([1] * 60, Sampling(min_tokens=5), "60 tokens.*up to 5,.*64"),
    ],
)
def test_what_can_never_run_is_refused_at_once(prompt, sampling, message, llama, start):
    with pytest.raises(InvalidRequestError, match=message):
        start(llama, num_blocks=4).submit(prompt, sampling)


def test_computed_kv_stays_until_its_job_is_closed(llama, start):
    engine = start(llama, max_num_batched_tokens=8)
    job = engine.submit(PROMPT, None)
    assert len(job.wait(PATIENCE).blocks) == 2
    assert [job.wait(PATIENCE) for _ in range(3)] == [Computed(8), Computed(16), Computed(20)]
    assert engine.pool.in_use == 2
    job.close()
    job.close()
    eventually(lambda: engine.pool.in_use == 0)


def test_a_request_that_fails_takes_no_other_with_it(llama, device, start):
    engine = start(llama, device=device)
    step, mixed = engine.runner.step, []
    engine.runner.step = lambda spans: mixed.append(len(spans)) or step(spans)
    gate = Gate(engine.runner, "step")
    # Claiming KV that nobody wrote makes it read the pool's NaN.
    broken = engine.submit(PROMPT[::-1], greedy(5), paused=True)
    broken.wait(PATIENCE)
    healthy = engine.submit(PROMPT, greedy(10))
    broken.resume(len(PROMPT) - 1, None)
    gate.open()
    with pytest.raises(KVTransferError, match="not finite"):
        collect(broken)
    broken.close()
    assert collect(healthy)[0] == reference_tokens(llama, PROMPT, 10)
    assert max(mixed) == 2
    assert generate(engine, [PROMPT[::-1]], greedy(3)) == [reference_tokens(llama, PROMPT[::-1], 3)]
    eventually(lambda: engine.pool.in_use == 0)


def test_an_idle_engine_sleeps(llama, start):
    engine = start(llama)
    schedule, rounds = engine.scheduler.schedule, []
    engine.scheduler.schedule = lambda: rounds.append(1) or schedule()
    paused = engine.submit(PROMPT, greedy(1), paused=True)
    paused.wait(PATIENCE)
    assert paused.wait(0.1) is None
    assert len(rounds) <= 3  # One for each order, the warm-up's among them.
