"""A small random model of each of transformers' architectures, and what it leaves in its cache."""

import dataclasses
from collections import Counter, defaultdict

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TEXT_ONLY = {
    "emu3_text_model": "Emu3ForCausalLM",
    "ernie4_5_vl_moe_text": "Ernie4_5_VLMoeTextModel",
    "glm4v_text": "Glm4vTextModel",
    "glm4v_moe_text": "Glm4vMoeTextModel",
    "deepseek_ocr2_text": "DeepseekOcr2TextModel",
    "glm_ocr_text": "GlmOcrTextModel",
    "hunyuan_vl_text": "HunYuanVLTextModel",
    "muse_glimmer_text": "MuseGlimmerTextModel",
    "paddleocr_vl_text": "PaddleOCRTextModel",
    "mistral4": "Mistral4Model",
    "qwen2_5_omni_text": "Qwen2_5OmniThinkerTextModel",
    "qwen2_5_vl_text": "Qwen2_5_VLTextModel",
    "qwen2_vl_text": "Qwen2VLTextModel",
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextModel",
    "qwen3_vl_moe_text": "Qwen3VLMoeTextModel",
    "qwen3_vl_text": "Qwen3VLTextModel",
    "step3p5": "Step3p7TextModel",
}
"""The language models of multimodal architectures that have no causal entry."""
TOKENS = 11

# Set wherever an architecture has the field. Sizes differ, so that a mix-up shows.
_SMALL = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "hidden_size"], 64),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"], 8),
    **dict.fromkeys(["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"], 8),
    **dict.fromkeys(["decoder_ffn_dim", "ffn_dim", "expert_ffn_hidden_size", "ffn_hidden_size"], 8),
    **dict.fromkeys(["q_lora_rank", "o_lora_rank", "hidden_size_per_layer_input"], 8),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k", "o_groups"], 2),
    **dict.fromkeys(["n_group", "topk_group", "zero_expert_num"], 1),
    **dict.fromkeys(["mamba_d_state", "ssm_state_size", "state_size"], 6),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "linear_num_value_heads"], 8),
    **dict.fromkeys(["mamba_n_groups", "n_groups", "linear_num_key_heads", "linear_num_heads"], 2),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size", "rotary_dim", "num_attention_heads"], 4),
    **dict.fromkeys(["linear_key_head_dim", "linear_head_dim", "mamba_head_dim"], 10),
    **dict.fromkeys(["decoder_layers", "num_decoder_layers"], 3),
    **dict.fromkeys(["decoder_attention_heads", "num_decoder_attention_heads"], 2),
    "num_hidden_layers": 7,
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 0,
    "linear_value_head_dim": 12,
    "kv_lora_rank": 24,
    "mamba_d_ssm": 96,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "is_decoder": True,
    "is_encoder_decoder": False,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [2, 2, 4]}}
_TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
_HYBRID = ["linear_attention", "hybrid"] * 3 + ["linear_attention"]
# What else an architecture needs to run, or to have a layer of each of its kinds.
_OWN = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "cohere_compass_text": {
        "layer_types": ["sliding_attention"] * 6 + ["full_attention"],
        "rope_parameters": dict.fromkeys(
            ["sliding_attention", "full_attention"], _MROPE["rope_parameters"]
        ),
    },
    "dbrx": {
        "d_model": 64,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 8},
    },
    "deepseek_v4": {"head_dim": 32, "compress_ratios": [0, 4, 128, 4, 128, 4, 0]},
    "dots1": {"n_shared_experts": 1, "max_window_layers": 4},
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    "git": {"vision_config": _TOWER | {"num_hidden_layers": 1}},
    "gpt_neo": {"num_layers": 7, "attention_types": [[["global"], 3], [["local"], 4]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3 + ["mamba"]},
    "hrm_text": {"num_hidden_layers": 2},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3 + ["conv"]},
    "longcat_flash": {"num_layers": 2, "num_hidden_layers": 4},
    "mamba2": {"num_heads": 8, "head_dim": 16},
    "minimax_m3_vl_text": {
        "sparse_attention_config": {"sparse_attention_freq": [0, 1] * 3 + [1]},
    },
    "nemotron_h": {"hybrid_override_pattern": "ME*-M*E"},
    "phi4_multimodal": {
        "vision_config": _TOWER | {"num_hidden_layers": 1},
        "audio_config": _TOWER | {"num_blocks": 1, "nemo_conv_channels": 8},
    },
    "qwen4_exp_text": {
        "head_dim": 16,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 20,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 50,
    },
    "xlstm": {"hidden_size": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": _HYBRID},
    "zamba2": {"layers_block_type": _HYBRID},
    "zaya": {"num_experts_per_tok": 1},
    **{kind: {"head_dim": 16} for kind in ("helium", "hunyuan_v1_dense", "hunyuan_v1_moe")},
    **{kind: _MROPE for kind in TEXT_ONLY if "vl" in kind or "4v" in kind or "omni" in kind},
    "ernie4_5_vl_moe_text": _MROPE | {"moe_intermediate_size": [8, 8]},
    "glm4v_moe_text": _MROPE | {"head_dim": 32},
    "glm_ocr_text": _MROPE,
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 7},
    "ministral": {"head_dim": 16},
    "step3p5": {"sliding_window": 5, "layer_types": ["sliding_attention"] * 6 + ["full_attention"]},
}


def text_kind(kind):
    """The architecture of the language model."""
    whole = CONFIG_MAPPING[kind]
    return whole().text_config.model_type if "text_config" in whole.sub_configs else kind


def small_fields(kind):
    config = CONFIG_MAPPING[kind]
    names = {field.name for field in dataclasses.fields(config)} | {*config.attribute_map}
    fields = {name: value for name, value in _SMALL.items() if name in names}
    fields = {config.attribute_map.get(name, name): value for name, value in fields.items()}
    if "kv_lora_rank" in fields:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    return fields | _OWN.get(kind, {})


def really_cached(config):
    """Run the model, and return the shapes in its cache by (layer, name)."""
    if name := TEXT_ONLY.get(config.model_type):
        model = getattr(transformers, name)(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    given = {}
    if config.model_type == "recurrent_gemma":
        given["past_key_values"] = transformers.DynamicCache(config=config)
    with torch.no_grad():
        output = model.eval()(input_ids=torch.arange(3, 3 + TOKENS)[None], use_cache=True, **given)
    if config.model_type == "rwkv":
        return {(n, "state"): sum(at[..., n].numel() for at in output.state) for n in range(7)}
    cache = {**output, **given}.get("past_key_values") or output.get("cache_params")
    cache = getattr(cache, "self_attention_cache", cache)
    shapes, state = {}, Counter()
    for number, layer in enumerate(getattr(cache, "layers", ())):
        shapes |= {(number, name): shape for name, shape in _attention(config, number, layer)}
        state[number] += _state(config, layer)
    for number, tensor in enumerate(getattr(cache, "linear_cache", ())):
        state[number] += tensor.numel() if torch.is_tensor(tensor) else 0
    for number, tensors in getattr(cache, "rnn_state", {}).items():
        state[number] += sum(tensor.numel() for tensor in tensors)
    for number, layer in enumerate(model.model.layers if given else ()):
        if hasattr(block := layer.temporal_block, "rg_lru"):
            state[number] += block.conv1d_state.numel() + block.rg_lru.recurrent_states.numel()
    return shapes | {(number, "state"): size for number, size in state.items() if size}


def _attention(config, number, layer):
    """Yield each part's name with its heads, its channels, and which tokens it has."""
    if getattr(layer, "keys", None) is None or not layer.keys.numel():
        return
    span = getattr(layer, "sliding_window", None)
    chunked = (getattr(config, "layer_types", None) or defaultdict(str))[number]
    tokens = "all" if not span else f"{'chunk' if 'chunked' in chunked else 'window'} {span}"
    keys, values = layer.keys, layer.values
    if config.model_type == "falcon":  # It caches a copy of a KV head for each of its query heads.
        keys, values = (tensor.unique_consecutive(dim=1) for tensor in (keys, values))
    if config.model_type == "deepseek_v4":
        assert torch.equal(keys, values)
        yield "recent", (1, keys.shape[3], tokens)
        yield from _compressed(layer)
    elif hasattr(config, "kv_lora_rank"):
        yield "latent", (keys.shape[1], keys.shape[3] + values.shape[3], tokens)
    else:
        yield "k", (keys.shape[1], keys.shape[3], tokens)
        yield "v", (values.shape[1], values.shape[3], tokens)
    for name in ("indexer_keys", "idx_keys"):
        if (indexer := getattr(layer, name, None)) is not None and indexer.numel():
            yield "indexer", (1, indexer.shape[-1], "all")


def _compressed(layer):
    for name, rows in getattr(layer, "compressed_kv", {}).items():
        rate, first = layer.compress_rate, name == "compressor"
        assert rows.shape[1] == TOKENS // rate
        yield "latent" if first else "indexer", (1, rows.shape[2], f"one in {rate}")
        channels = layer.buffer_kv[name].shape[2] + layer.buffer_gate[name].shape[2]
        before = layer.overlap_kv[name].shape[1] if hasattr(layer, "overlap_kv") else 0
        yield name if first else "indexer_compressor", (1, channels, f"window {rate + before}")


def _state(config, layer):
    """Count the values of recurrent state that the next token needs."""
    total = sum(
        at.numel() for at in getattr(layer, "recurrent_states", {}).values() if at is not None
    )
    for place, inputs in getattr(layer, "conv_states", {}).items():
        if inputs is not None and inputs.is_floating_point():  # The others are the prompt's ids.
            # Most keep a whole kernel of inputs, of which the oldest is never read again.
            exact = config.model_type == "zaya" or (config.model_type, place) == (
                "qwen4_exp_text",
                1,
            )
            total += inputs.shape[1] * (inputs.shape[2] - (not exact))
    return total


def derived(layout):
    """A layout in the form that `really_cached` returns."""
    shapes = {}
    for plane in layout.planes:
        group = layout.groups[plane.group]
        if group.state:
            key = plane.layer, "state"
            shapes[key] = shapes.get(key, 0) + len(plane.heads) * plane.channels
        elif plane.part != "indexer_scale":  # transformers does not quantise an indexer's keys.
            tokens = f"one in {group.compression}" if group.compression > 1 else "all"
            tokens = f"window {group.window}" if group.window else tokens
            tokens = f"chunk {group.chunk}" if group.chunk else tokens
            shapes[plane.key] = len(plane.heads), plane.channels, tokens
    return shapes
