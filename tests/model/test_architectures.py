"""Each of transformers' causal architectures is derived as it really caches, or is refused."""

import copy
import json

import pytest
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING

from kvtransfer import KVLayout
from kvtransfer.errors import UnsupportedModelError
from kvtransfer.model.families import parts_of
from tests.configs import saved
from tests.model.architectures import (
    CAUSAL,
    TEXT_ONLY,
    derived,
    really_cached,
    small_fields,
    text_kind,
)

REFUSED = {
    *("blt", "cpmant", "mllama", "musicgen", "musicgen_melody", "openai-gpt", "reformer"),
    *("xlm", "xlnet", "gemma4_assistant", "gemma4_unified_assistant"),
}
DERIVED = [kind for kind in [*CAUSAL, *TEXT_ONLY] if kind not in REFUSED]
SAMPLE = {"gpt2", "gpt_oss", "llama4", "glm_moe_dsa", "deepseek_v4", "nemotron_h", "qwen3_5"}
SAMPLE |= {"kimi_linear", "lfm2", "jamba"}
_REJECTIONS = (
    AssertionError,
    AttributeError,
    RuntimeError,
    StrictDataclassError,
    TypeError,
    ValueError,
)
"""How transformers says that a config is impossible."""
each = pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[] if kind in SAMPLE else pytest.mark.thorough) for kind in DERIVED],
)


def layout_of(folder, config):
    # Only an engine pools Qwen4's indexer.
    served = "qwen4" not in config["model_type"]
    return derived(KVLayout.from_model(saved(folder, config), dtype="float32", served=served))


def as_saved(config):
    return json.loads(config.to_json_string(use_diff=False))


def check(tmp_path, kind, **changes):
    fields = small_fields(text := text_kind(kind)) | changes
    config = CONFIG_MAPPING[text](**copy.deepcopy(fields))
    files = [as_saved(config), {"model_type": text, **fields}]
    expected = really_cached(config)
    assert expected
    for file in files:
        whole = file if kind == text else {"model_type": kind, "text_config": file}
        assert layout_of(tmp_path, whole) == expected


@each
def test_the_layout_is_what_a_small_model_leaves_in_its_cache(tmp_path, kind):
    check(tmp_path, kind)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bloom", {"n_embed": 96}),
        ("falcon_mamba", {"expand": 16, "intermediate_size": 40}),
        ("mamba", {"expand": 16, "intermediate_size": 40}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
        ("falcon", {"multi_query": False}),
        ("gpt_bigcode", {"multi_query": False}),
        ("glm_moe_dsa", {"index_topk_freq": 3}),
        ("glm_moe_dsa", {"index_topk_pattern": "FSSFSFS"}),
        (
            "kimi_linear",
            {
                "linear_attn_config": {
                    "kda_layers": [1, 2, 4, 5, 6],
                    "full_attn_layers": [3, 7],
                    "num_heads": 4,
                    "head_dim": 6,
                    "short_conv_kernel_size": 3,
                }
            },
        ),
        ("llama4_text", {"no_rope_layers": [1, 0, 1, 1, 0, 0, 1], "attention_chunk_size": 4}),
        ("cohere2_moe", {"first_k_dense_replace": 2}),
        ("qwen3_next", {"full_attention_interval": 3}),
        ("olmo_hybrid", {"num_hidden_layers": 3}),
        *(
            (kind, {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 4})
            for kind in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3")
        ),
        *((kind, {"sliding_window": 5}) for kind in ("llama", "starcoder2", "phimoe", "granite")),
    ],
)
def test_an_option_that_changes_the_cache(tmp_path, kind, changes):
    check(tmp_path, kind, **changes)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", DERIVED)
def test_a_usual_field_counts_only_where_the_architecture_reads_it(tmp_path, kind):
    kind, compared = text_kind(kind), 0
    options = [{"head_dim": 32}, {"num_key_value_heads": 1}, {"sliding_window": 5}]
    if "kv_lora_rank" in small_fields(kind):  # MLA has neither KV heads nor a window.
        options = [{"v_head_dim": 32}]
    for changes in options:
        try:
            config = CONFIG_MAPPING[kind](**copy.deepcopy(small_fields(kind) | changes))
            file, expected = as_saved(config), really_cached(config)
        except _REJECTIONS:
            continue
        assert layout_of(tmp_path, file) == expected, changes
        compared += 1
    assert compared


@pytest.mark.thorough
@pytest.mark.parametrize("kind", DERIVED)
def test_a_missing_field_means_what_transformers_takes_it_for(kind):
    """Or it is refused. A file may leave out any field that has the architecture's default."""
    kind = text_kind(kind)
    whole = as_saved(CONFIG_MAPPING[kind](**copy.deepcopy(small_fields(kind))))
    compared = 0
    for name in whole.keys() - {"model_type"}:
        sparse = {key: value for key, value in whole.items() if key != name}
        try:
            ours = parts_of(sparse, "float32", served=True)
            filled = as_saved(CONFIG_MAPPING[kind].from_dict(copy.deepcopy(sparse)))
        except (UnsupportedModelError, *_REJECTIONS):
            continue
        assert ours == parts_of(filled, "float32", served=True), name
        compared += 1
    assert compared


@pytest.mark.thorough
@pytest.mark.parametrize("kind", sorted(REFUSED))
def test_any_other_is_refused(tmp_path, kind):
    config = {"model_type": kind}
    if not CONFIG_MAPPING[kind].has_no_defaults_at_init:
        text = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        given = {"text_config": text} if "assistant" in kind else {}
        config = as_saved(CONFIG_MAPPING[kind](**given))
    with pytest.raises(UnsupportedModelError, match=r"cannot be derived|no cache of its own"):
        KVLayout.from_model(saved(tmp_path, config))
