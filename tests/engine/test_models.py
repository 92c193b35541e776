"""The engine's logits against transformers', over the shapes that a config can take."""

import json
import random
from pathlib import Path

import pytest
import torch

from kvtransfer_services.engine.attention import pieces
from kvtransfer_services.engine.request import Request, Span
from tests import phi3_small
from tests.checkpoints import (
    EOS,
    FAMILIES,
    SMOLLM2,
    random_prompt,
    reference_logits,
    reference_tokens,
    write_checkpoint,
)
from tests.engine.driving import generate, greedy

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "llama": ("llama", {}),
    "tied-one-kv-head": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "biases-all-kv-heads": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    ),
    "head-dim": ("llama", {"head_dim": 24, "rms_norm_eps": 0.1}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}}),
    "yarn": ("llama", {"rope_parameters": YARN}),
    "yarn-tuned": (
        "llama",
        {"rope_parameters": {**YARN, "beta_fast": 8, "truncate": False, "attention_factor": 1.5}},
    ),
    "mistral": ("mistral", {}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "phi3-small-128k": ("phi3small", {}),
    "phi3-small-8k": (
        "phi3small",
        {
            "rope_scaling": None,
            "rope_position_scale": 0.5,
            "mup_use_scaling": False,
            "blocksparse_vert_stride": 8,
        },
    ),
    "phi3-small-like-heads": ("phi3small", {"blocksparse_homo_head_pattern": True}),
    "kimi-k2": ("kimi_k2", {}),
    "v2-lite": ("deepseek_v2", {}),
    "v2": (
        "deepseek_v2",
        {
            "q_lora_rank": 24,
            "topk_method": "group_limited_greedy",
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 4.0,
            "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5},
        },
    ),
    "v3": ("deepseek_v3", {}),
    "v3-plain": (
        "deepseek_v3",
        {
            "q_lora_rank": None,
            "rope_parameters": None,
            "rope_interleave": False,
            "norm_topk_prob": False,
            "n_group": 1,
            "topk_group": 1,
            "attention_bias": True,
            "rms_norm_eps": 0.1,
            "v_head_dim": 32,
        },
    ),
}


def scored(prompt, blocks):
    """A request that needs the logits of every position."""
    return Request(prompt, greedy(1), prompt_logprobs=0, blocks=blocks)


def logits_of(engine, spans):
    with torch.inference_mode():
        logits = engine.runner.model.logits(engine.runner.forward(spans))
    return logits.cpu().split([len(span) for span in spans])


def assert_logits_match(engine, model, lengths=(150, 33, 16, 2, 1)):
    """Feed prompts together in random spans, through scattered blocks, checking every span."""
    draw = random.Random(0)
    free = draw.sample(range(engine.pool.total), engine.pool.total)
    todo = {}
    for length in lengths:
        blocks = [free.pop() for _ in range(-(-length // engine.pool.block_size))]
        prompt = random_prompt(length)
        todo[scored(prompt, blocks)] = reference_logits(model, prompt)
    while todo:
        spans = []
        for request in todo:
            count = min(draw.choice([1, 1, 1, 2, 7, 40]), request.pending)
            spans.append(Span(request, request.computed, request.computed + count))
            request.computed += count
        for span, actual in zip(spans, logits_of(engine, spans), strict=True):
            expected = todo[span.request][span.start : span.stop]
            torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
            if not span.request.pending:
                del todo[span.request]


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_transformers(variant, device, start, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_TOKENS", 29)
    family, overrides = VARIANTS[variant]
    model = write_checkpoint(family, tmp_path, **overrides)
    assert_logits_match(start(model, device=device, block_size=5), model)


@pytest.mark.parametrize("variant", ["llama3", "qwen2", "v2", "v3"])
def test_reads_configs_as_their_makers_spell_them(variant, start, tmp_path):
    family, overrides = VARIANTS[variant]
    saved = write_checkpoint(family, tmp_path / "saved", **overrides)
    published = write_checkpoint(family, tmp_path / "published", **overrides)
    path = Path(published, "config.json")
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}
    for added_by_transformers in ("head_dim", "rope_interleave", "mlp_bias", "layer_types"):
        config.pop(added_by_transformers, None)
    if variant == "v3":
        config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    path.write_text(json.dumps(config))
    assert_logits_match(start(published), saved)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_float32(family, dtype, device, start, tmp_path):
    model, prompt = write_checkpoint(family, tmp_path), random_prompt(40)
    engine, expected = start(model, device=device, dtype=dtype), reference_logits(model, prompt)
    request, errors = Request([], greedy(1), blocks=[5, 1, 3]), []
    for stop in (20, 30, *range(31, 41)):
        span, request.tokens = Span(request, len(request.tokens), stop), prompt[:stop]
        logits = logits_of(engine, [span])[0][-1]
        errors.append((logits - expected[stop - 1])[:EOS].norm() / expected[stop - 1, :EOS].norm())
    # The median, since rounding may tip a token over to another expert.
    assert torch.stack(errors).median() < 0.1


def test_long_rope_follows_max_model_len_and_its_kv_is_kept_apart(start, tmp_path):
    model, prompt = write_checkpoint("phi3small", tmp_path), random_prompt(30)
    engines = {"short": start(model, max_model_len=256), "long": start(model, max_model_len=257)}
    for length, engine in engines.items():
        [logits] = logits_of(engine, [Span(scored(prompt, [1, 0]), 0, 30)])
        expected = phi3_small.Reference(model, length).logits(prompt)
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)
    assert engines["short"].cache.layout.model != engines["long"].cache.layout.model


def test_the_last_layer_finishes_only_the_rows_whose_logits_are_needed(llama, device, start):
    engine, prompt, finished = start(llama, device=device), random_prompt(9), []
    engine.runner.model.layers[-1].mlp.register_forward_pre_hook(
        lambda _, inputs: finished.append(len(inputs[0]))
    )
    offered, sampled = Request(prompt, blocks=[0]), Request(prompt, greedy(1), blocks=[1])
    spans = [Span(offered, 0, 9), Span(sampled, 0, 9), Span(scored(prompt, [2]), 0, 4)]
    _, last, first = logits_of(engine, spans)
    expected = reference_logits(llama, prompt)[[8, 0, 1, 2, 3]]
    torch.testing.assert_close(torch.cat([last[-1:], first]), expected, atol=2e-4, rtol=1e-4)
    engine.runner.forward(spans[:1])
    assert finished == [5]


def test_mla_caches_only_the_latent_and_the_rope_key(start, tmp_path):
    layout = start(write_checkpoint("deepseek_v3", tmp_path)).cache.layout
    layers, block_size, latent, rope, float32 = 3, 16, 32, 8, 4
    assert layout.bytes_per_block == layers * block_size * (latent + rope) * float32


def test_smollm2_equals_transformers(start):
    engine = start(SMOLLM2, max_num_batched_tokens=24)
    prompts = [random_prompt(length) for length in (49, 16, 3)]
    expected = [reference_tokens(SMOLLM2, prompt, 6) for prompt in prompts]
    assert generate(engine, prompts, greedy(6)) == expected
    assert_logits_match(engine, SMOLLM2, lengths=(45, 4))
