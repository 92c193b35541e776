import json
import re
import shutil
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import save_file

from kvtransfer import KVLayout, Prompt, Sharding
from kvtransfer.errors import ConfigError, InvalidRequestError, LayoutError, UnsupportedModelError
from kvtransfer.model.families.table import FAMILIES
from tests import configs
from tests.cluster import ROOT
from tests.configs import saved
from tests.model.architectures import CAUSAL, TEXT_ONLY

TINY = {
    "vocab_size": 32,
    "hidden_size": 48,
    "intermediate_size": 16,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
PER_LAYER = {"vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 8, "head_dim": 8}


def shapes(layout):
    keys = [plane for plane in layout.planes if plane.part == "k"]
    return [(len(p.heads), p.channels, layout.groups[p.group].window) for p in keys]


@pytest.mark.parametrize(
    ("config", "per_token"),
    [
        (configs.DEEPSEEK_V3, 70_272),
        (configs.KIMI_K2, 70_272),
        ({"model_type": "kimi_k25", "text_config": configs.KIMI_K2}, 70_272),
        (configs.DEEPSEEK_V32, 61 * (1152 + 132)),
        (configs.DEEPSEEK_V2_LITE, 27 * 1152),
        (configs.PHI3_SMALL, 32 * 2 * 8 * 128 * 2),
    ],
)
def test_published_models(tmp_path, config, per_token):
    layout = KVLayout.from_model(saved(tmp_path, config), block_size=64)
    assert layout.bytes_per_block == 64 * per_token


def per_layer(layout):
    """The bytes of each layer, for each row of each of its parts."""
    sizes = Counter()
    for plane in layout.planes:
        sizes[plane.layer] += plane.row_bytes
    return [sizes[layer] for layer in range(max(sizes) + 1)]


_BLOCKS = [{"n_heads_in_group": 2}, {"no_op": True}, {"n_heads_in_group": 4}]
_MIMO = {"hybrid_layer_pattern": [0, 1, 1], "head_dim": 6, "v_head_dim": 4}
_SPARSE = {"sparse_attention_freq": [0, 1, 1], "sparse_index_dim": 8}
_KDA = {"num_heads": 2, "head_dim": 8, "short_conv_kernel_size": 4}
_POOLED = {"kv_lora_rank": 16, "qk_rope_head_dim": 0, "index_head_dim": 128, "index_kpool": 4}
_QWEN4 = {"indexer_head_dim": 8, "indexer_compress_ratio": 3, "layer_types": ["full_attention"] * 3}
# Architectures that transformers lacks, or caches otherwise than vLLM 0.36, whose source has these.
BY_SOURCE = [
    *((kind, {}, [96] * 3) for kind in ("internlm2", "minicpm", "orion", "mimo", "deepseek")),
    *((kind, {}, [96] * 3) for kind in ("phi3_v", "phi4mm", "dots_ocr", "minicpmv", "minicpmo")),
    # Flat configs that makers publish under another name than transformers has.
    ("step3p7", {"head_dim": 5}, [40] * 3),
    ("minimax_m3", {"sparse_attention_config": _SPARSE, "head_dim": 5}, [40, 56, 56]),
    ("deepseek_ref", {"compress_ratios": [0, 0, 128]}, [584, 584, 2 * 584 + 4096]),
    *((kind, {"head_dim": 5}, [40] * 3) for kind in ("bailing_moe", "solar", "internlm3")),
    ("phi3small", {}, [96] * 3),
    ("kimi_k2", {"kv_lora_rank": 16}, [160] * 3),
    ("step3_text", {"head_dim": 5}, [20] * 3),
    ("chatglm", {"num_layers": 2}, [192] * 2),
    (
        "chatglm",
        {"num_layers": 2, "multi_query_attention": 1, "multi_query_group_num": 1},
        [48] * 2,
    ),
    ("nemotron-nas", {"block_configs": [{"attention": at} for at in _BLOCKS]}, [96, 0, 48]),
    ("mimo_v2", _MIMO | {"swa_num_key_value_heads": 3, "swa_head_dim": 8}, [40, 72, 72]),
    ("deepseek_v2", {"use_mla": False, "kv_lora_rank": None}, [96] * 3),
    (
        "glm5_next",
        _POOLED | {"linear_attn_config": _KDA, "num_hidden_layers": 4},
        [3 * 16 * 3 * 2 + 2 * 64 * 4] * 3 + [32 + 132 + 4 * 2 * 128 * 2],
    ),
    ("qwen4_exp", _QWEN4 | {"head_dim": 5}, [40 + 16 + 4 * 16] * 3),
]


@pytest.mark.parametrize(("kind", "fields", "sizes"), BY_SOURCE)
def test_what_only_an_engines_source_shows(tmp_path, kind, fields, sizes):
    config = TINY | {"model_type": kind, "num_hidden_layers": 3, "dtype": "bfloat16"} | fields
    assert per_layer(KVLayout.from_model(saved(tmp_path, config), served=True)) == sizes


def test_every_listed_architecture_is_checked_and_documented():
    checked = {*CAUSAL, *TEXT_ONLY, *(kind for kind, _, _ in BY_SOURCE)}
    assert all({name, name.removesuffix("_text"), f"{name}_text"} & checked for name in FAMILIES)
    table = (ROOT / "docs/layouts.md").read_text().partition("| Shown |")[2].split("\n\n")[0]
    assert set(re.findall(r"`([\w-]+)`", table)) == set(FAMILIES)


def test_the_text_of_a_model_that_speaks(tmp_path):
    text = TINY | {"model_type": "qwen3_omni_moe_text"}
    config = {"model_type": "qwen3_omni_moe", "thinker_config": {"text_config": text}}
    assert shapes(KVLayout.from_model(saved(tmp_path, config))) == [(2, 12, None)] * 6


def test_each_piece_of_a_convolution_is_sharded_by_itself(tmp_path):
    folder = saved(tmp_path, configs.NEMOTRON_3_NANO)
    layout = KVLayout.from_model(folder, dtype="fp8", sharding=Sharding(tp=16), rank=5)
    assert [(p.part, p.heads, p.channels, p.dtype) for p in layout.planes if p.layer == 0] == [
        ("conv_x", range(20, 24), 3 * 64, "bfloat16"),
        ("conv_b", range(2, 3), 3 * 128, "bfloat16"),
        ("conv_c", range(2, 3), 3 * 128, "bfloat16"),
        ("recurrent", range(20, 24), 64 * 128, "float32"),
    ]


def test_pipeline_stages_count_the_layers_that_cache_nothing(tmp_path):
    folder = saved(tmp_path, configs.NEMOTRON_3_NANO)
    last = KVLayout.from_model(folder, sharding=Sharding(pp=(49, 3)), rank=1)
    assert {plane.layer for plane in last.planes} == {50}
    with pytest.raises(LayoutError, match="layers 51 to 51, the stage of rank 1, cache nothing"):
        KVLayout.from_model(folder, sharding=Sharding(pp=(51, 1)), rank=1)


def test_deepseeks_fp8_rows_and_indexer(tmp_path):
    folder = saved(tmp_path, configs.DEEPSEEK_V32)
    latent, values, scales = KVLayout.from_model(folder, dtype="fp8_ds_mla", block_size=64).planes[
        :3
    ]
    assert (latent.row_bytes, latent.strides.block) == (656, 64 * 656)
    assert (values.tensor, values.offset, values.strides.slot) == (scales.tensor, 0, 128)
    assert (scales.offset, scales.strides.slot, scales.strides.block) == (64 * 128, 4, 64 * 132)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {}),
        ("llama", {"head_dim": 32, "num_key_value_heads": None}),
        ("mistral", {"sliding_window": 7}),
        ("mistral", {"sliding_window": None, "head_dim": 8}),
        ("mixtral", {"num_local_experts": 2}),
        ("qwen2", {"sliding_window": 7}),
        ("qwen2", {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 4}),
        ("qwen3", {}),
        ("qwen3_moe", EXPERTS),
        ("gemma", {}),
        ("gemma2", {"sliding_window": 7}),
        ("gemma3_text", {"sliding_window": 7}),
        ("gemma3_text", {"sliding_window_pattern": 3}),
        ("gemma3n_text", PER_LAYER | {"num_hidden_layers": 10, "num_kv_shared_layers": 5}),
        ("gemma4_text", PER_LAYER | {"global_head_dim": 16}),
        ("gemma4_text", PER_LAYER | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        ("phi3", {"sliding_window": 7}),
    ],
)
def test_a_layout_matches_the_cache_that_transformers_fills(tmp_path, kind, fields):
    config = transformers.AutoConfig.for_model(kind, **TINY | fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    cache = model(torch.tensor([[3, 4]]), use_cache=True).past_key_values
    expected = [
        (layer.keys.shape[1], layer.keys.shape[3], getattr(layer, "sliding_window", None))
        for layer in cache.layers
    ]
    config.save_pretrained(tmp_path / "whole")
    assert shapes(KVLayout.from_model(tmp_path / "whole")) == expected
    # Published files leave out what equals the architecture's default.
    sparse = saved(tmp_path / "sparse", {"model_type": kind, **TINY, **fields})
    assert shapes(KVLayout.from_model(sparse)) == expected


@pytest.mark.parametrize(
    "kind",
    ["llava", "gemma3", "gemma3n", "mistral3", "llama4", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"],
)
def test_a_text_config_nested_in_a_multimodal_one(tmp_path, kind):
    config = transformers.AutoConfig.for_model(kind, dtype="float16")
    config.save_pretrained(tmp_path)
    text, plane = config.text_config, KVLayout.from_model(tmp_path).planes[0]
    channels = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    assert (len(plane.heads), plane.channels) == (text.num_key_value_heads, channels)
    assert plane.dtype == "float16"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_like_a_clean_one(tmp_path, encoding):
    clean = KVLayout.from_model(saved(tmp_path, configs.DEEPSEEK_V3))
    text = json.dumps(configs.DEEPSEEK_V3, indent=1, sort_keys=True).replace("torch_dtype", "dtype")
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert KVLayout.from_model(tmp_path) == KVLayout.from_model(tmp_path / "config.json") == clean


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "reformer"}, "architecture 'reformer' cannot be derived"),
        ({"model_type": "kimi_linear", "dsa_config": {"index_topk": 8}}, "has a dsa_config"),
        ({"model_type": "bert"}, "is an encoder"),
        ({"model_type": "bart"}, "attends to an encoder"),
        ({"model_type": "deepseek_v4", "compress_ratios": [16] * 61}, "'compressed by 16'"),
        ({"model_type": "nemotron_h"}, "malformed"),
        ({"model_type": None}, "names no model_type"),
        ({"kv_lora_rank": None}, "kv_lora_rank = None"),
        ({"num_hidden_layers": "many"}, "num_hidden_layers = 'many'"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"]}, "'linear_attention'"),
        ({"model_type": "llama", "num_kv_shared_layers": "2"}, "malformed"),
        ({"model_type": "llama", "num_kv_shared_layers": -3}, "-3 share KV"),
        ({"num_hidden_layers": 1 << 24}, "the most is 4,096"),
    ],
)
def test_what_cannot_be_derived_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(UnsupportedModelError, match=message):
        KVLayout.from_model(saved(tmp_path, configs.DEEPSEEK_V3, **changes))


@pytest.mark.parametrize(
    ("text", "message"), [(None, "cannot read"), ("{\n,", "line 2"), ("[]", "JSON object")]
)
def test_a_broken_file_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        KVLayout.from_model(tmp_path)


def test_a_fingerprint_follows_contents_and_not_paths(tmp_path):
    def fingerprint(name, tuned=0, **changes):
        folder = saved(tmp_path / name, configs.PHI3_SMALL, **changes)
        weights = {"large": torch.zeros(1 << 20), "small": torch.zeros(8) + tuned}
        save_file(weights, f"{folder}/model.safetensors")
        return KVLayout.from_model(folder).model

    base = fingerprint("base")
    assert KVLayout.from_model(shutil.copytree(tmp_path / "base", tmp_path / "copy")).model == base
    assert fingerprint("resaved", transformers_version="9", torch_dtype="float16") == base
    assert len({base, fingerprint("tuned", tuned=1), fingerprint("rope", rope_theta=5)}) == 3


@pytest.mark.parametrize("tokens", [[-1], [1 << 32], [1.5], ["a"]])
def test_token_ids_must_be_unsigned_integers(tokens):
    with pytest.raises(InvalidRequestError, match="token ids"):
        Prompt(tokens).digest  # noqa: B018
