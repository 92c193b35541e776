"""The architectures whose caches are derived, by `model_type`.

A config with the usual fields can still belong to a model that caches something else. So only an
architecture that a test holds to a real cache, or to an engine's source, is listed.
"""

from collections.abc import Callable, Mapping
from functools import partial

from kvtransfer.model.families import attention, recurrent, renames, schedules
from kvtransfer.model.families.base import (
    CHUNKED,
    FULL,
    INDEXED,
    LINEAR,
    SLIDING,
    Cache,
    Config,
    Family,
    Layer,
    Schedule,
)
from kvtransfer.model.families.renames import aliases, mha
from kvtransfer.model.families.schedules import always, every, if_served, uniform

_SHORT = {"kv": "num_key_value_heads", "dim": "head_dim", "window": "sliding_window"}
_SHORT |= {
    "layers": "num_hidden_layers",
    "period": "sliding_window_pattern",
    "rope": "qk_rope_head_dim",
}
_GQA = dict.fromkeys([FULL, SLIDING, CHUNKED], attention.gqa)
_NOTHING: dict[str, Cache] = dict.fromkeys(["mlp", "moe"], lambda layer: [])


def _family(
    caches: Mapping[str, Cache],
    schedule: Schedule = uniform,
    rename: Callable[[Layer], Config] = aliases(),  # noqa: B008
    served: Config | None = None,
    **defaults: object,
) -> Family:
    """Describe an architecture. A default may go by its name in `_SHORT`."""
    return Family(caches, schedule, _spelled(defaults), rename, _spelled(served or {}))


def _spelled(defaults: Config) -> Config:
    return {_SHORT.get(name, name): value for name, value in defaults.items()}


def _hybrid(state: Cache, full: Cache = attention.gqa) -> dict[str, Cache]:
    return {LINEAR: state, FULL: full}


_gqa = partial(_family, _GQA)
_mla = partial(_family, {FULL: attention.mla}, always(FULL), rope=64)
_dsa = partial(
    _family, {INDEXED: attention.sparse_mla}, always(INDEXED), rope=64, index_head_dim=128
)
_deepseek = partial(_family, {FULL: attention.deepseek}, always(FULL), renames.deepseek, rope=64)
_gemma = partial(_gqa, every("sliding_window_pattern"), dim=256, kv=4, layers=26, window=4096)
_gemma4 = partial(_gqa, schedules.gemma4, dim=256, kv=4, layers=30, period=6, global_head_dim=512)
_mamba = partial(_family, mamba_expand=2, mamba_d_conv=4)
_mamba2 = partial(_mamba, mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256)
_gdn = partial(
    _family,
    schedule=every("full_attention_interval", LINEAR),
    dim=256,
    full_attention_interval=4,
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
)
_7B = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
_7b = partial(_gqa, **_7B)

_ATTENTION = {
    # Every token, or one window for all layers.
    "apertus arcee aria_text cohere diffllama doge flex_olmo granite granitemoe": _gqa(),
    "granitemoeshared hunyuan_v1_dense hunyuan_v1_moe hyperclovax jais2 nanochat": _gqa(),
    "nemotron olmo olmo2 olmoe phi bailing_moe": _gqa(),
    "internlm2 internlm3 minicpm orion phi3_v phi4mm solar": _gqa(),
    "llama": _7b(if_served(uniform)),
    "mistral ministral": _7b(always(SLIDING), kv=8, window=4096),
    "mixtral": _7b(always(SLIDING), kv=8),
    "ministral3": _gqa(always(SLIDING), kv=8, dim=128),
    "phi3": _gqa(always(SLIDING)),
    "phi3small": _gqa(always(FULL)),  # Block-sparse attention skips reads, but caches every token.
    "gemma": _gqa(if_served(uniform), kv=16, dim=256),
    "qwen3_vl_text": _gqa(if_served(uniform), dim=128, served={"kv": 32}),
    "qwen3_vl_moe_text": _gqa(if_served(uniform), served={"kv": 16}),
    "qwen3_moe": _gqa(
        if_served(uniform), served={"kv": 4, "window": 4096}, use_sliding_window=False
    ),
    "qwen3_omni_moe_text ernie4_5_moe ernie4_5_vl_moe_text": _gqa(kv=4),
    "glm glm4 ernie4_5 paddleocr_vl_text": _gqa(kv=2, dim=128),
    "glm4v_text starcoder2": _gqa(kv=2),
    "glm4_moe glm4v_moe_text glm_ocr_text phimoe phi4_multimodal emu3_text_model": _gqa(kv=8),
    "hy_v3 minimax_m2 seed_oss solar_open": _gqa(kv=8, dim=128),
    "bitnet": _gqa(kv=5),
    "helium": _gqa(kv=20, dim=128),
    "moshi": _gqa(window=3000),
    "stablelm": _gqa(rename=renames.no_head_dim, kv=32),
    "deepseek deepseek_ocr2_text": _gqa(rename=renames.no_head_dim),
    "hunyuan_vl_text": _gqa(rename=aliases(head_dim="attention_head_dim")),
    "jetmoe": _gqa(rename=aliases(head_dim="kv_channels"), kv=16, dim=128),
    "step3_text": _gqa(rename=lambda model: {"num_key_value_heads": 1}, dim=256),
    "falcon": _gqa(rename=renames.falcon),
    "chatglm": _gqa(rename=renames.chatglm),
    "dbrx": _gqa(rename=renames.dbrx),
    "gpt_bigcode": _gqa(rename=renames.gpt_bigcode),
    "hrm_text": _gqa(rename=renames.hrm, dim=128, H_cycles=2, L_cycles=3),
    "nemotron-nas": _family(_GQA | _NOTHING, rename=renames.nemotron_nas),
    # A KV head for each query head.
    "biogpt git gpt_neox gpt_neox_japanese opt persimmon": _gqa(rename=mha()),
    "codegen ctrl gpt2 gpt-sw3 gptj": _gqa(rename=renames.gpt2),
    "bloom": _gqa(rename=renames.bloom),
    "gpt_neo": _gqa(rename=mha("num_layers", "num_heads", "hidden_size")),
    "mpt": _gqa(rename=mha("n_layers", "n_heads", "d_model")),
    "xglm": _gqa(rename=mha("num_layers", "attention_heads", "d_model")),
    "bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert rembert "
    "roberta roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl xmod": _gqa(
        rename=renames.bert
    ),
    "bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus plbart whisper": (
        _gqa(rename=renames.bart, is_encoder_decoder=True)
    ),
    "prophetnet": _gqa(rename=renames.prophetnet, is_encoder_decoder=True),
    "trocr": _gqa(rename=renames.bart),
    # Windows or chunks in some layers.
    "qwen2": _gqa(schedules.qwen, served={"kv": 32, "window": 4096}),
    "qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text": _gqa(schedules.qwen, served={"kv": 8}),
    "qwen2_5_omni_text": _gqa(schedules.qwen, kv=4),
    "dots_ocr mimo minicpmo minicpmv": _gqa(schedules.qwen),
    "qwen3": _gqa(schedules.qwen, dim=128, served={"kv": 32, "window": 4096}),
    "qwen2_moe": _gqa(if_served(schedules.qwen2_moe), served={"kv": 16, "window": 4096}),
    "dots1": _gqa(schedules.dots1, kv=32, window=4096),
    "gemma2 vaultgemma": _gemma(period=2),
    "gemma3_text": _gemma(period=6),
    "gemma3n_text": _gemma(period=5, kv=2, layers=35, num_kv_shared_layers=15, window=512),
    "gemma4_text": _gemma4(window=512),
    "gemma4_unified_text": _gemma4(window=1024),
    "llama4_text": _gqa(
        if_served(schedules.llama4),
        kv=8,
        dim=128,
        attention_chunk_size=8192,
        no_rope_layer_interval=4,
    ),
    "gpt_oss": _gqa(every(2), kv=8, dim=64, window=128),
    "afmoe": _gqa(
        every("global_attn_every_n_layers"), dim=128, window=1024, global_attn_every_n_layers=4
    ),
    "cohere2": _gqa(every("sliding_window_pattern"), window=4096, period=4),
    "cohere2_moe": _gqa(
        schedules.cohere2_moe, dim=128, window=4096, period=4, prefix_dense_sliding_window_pattern=1
    ),
    "cohere_compass_text": _gqa(always(FULL), window=4096),
    "cwm": _gqa(every(4, first=True), kv=8, dim=128, window=8192),
    "exaone4 exaone_moe": _gqa(schedules.exaone, kv=32, window=4096, period=4),
    "granite_swa": _gqa(every(4, first=True), kv=4, window=128),
    "granitemoe_swa": _gqa(every(4, first=True), window=128),
    "laguna": _gqa(always(FULL), kv=8, dim=128, window=512),
    "mellum": _gqa(always(FULL), kv=4, dim=128, window=1024),
    "muse_glimmer_text": _gqa(schedules.muse_glimmer, kv=2, dim=128, window=2048),
    "olmo3": _gqa(every(4), window=4096),
    "smollm3": _gqa(schedules.smollm3, kv=4, no_rope_layer_interval=4),
    "step3p5 step3p7": _gqa(
        always(FULL), aliases(num_key_value_heads="num_attention_groups"), kv=8, dim=128
    ),
    "modernbert-decoder": _gqa(
        every("global_attn_every_n_layers", first=True),
        renames.modernbert,
        global_attn_every_n_layers=3,
    ),
    "mimo_v2_flash mimo_v2": _family(
        dict.fromkeys([FULL, SLIDING], attention.mimo),
        schedules.mimo,
        aliases(sliding_window="sliding_window_size"),
        kv=4,
        dim=192,
        v_head_dim=128,
        window=128,
    ),
    # Latents, indexers and compression.
    "deepseek_v2 deepseek_v3 kimi_k2 mistral4": _deepseek(),
    "deepseek_v32": _deepseek(served={"index_head_dim": 128}),
    "axk1 glm4_moe_lite youtu": _mla(),
    "minicpm3": _mla(rope=32),
    "longcat_flash": _mla(renames.longcat),
    "glm_moe_dsa": _dsa(),
    "axk2": _dsa(rope=32),
    "hy_v4": _dsa(index_topk_freq=4),
    "minimax_m3 minimax_m3_vl_text": _family(
        {FULL: attention.gqa, "minimax_m3_sparse": attention.block_sparse},
        schedules.minimax_m3,
        renames.minimax_m3,
        kv=4,
        dim=128,
        index_head_dim=128,
    ),
    "deepseek_v4 deepseek_ref": _family(
        {
            SLIDING: attention.recent,
            "compressed_sparse_attention": partial(attention.compressed, indexed=True),
            "heavily_compressed_attention": partial(attention.compressed, indexed=False),
        },
        schedules.deepseek_v4,
        renames.deepseek_v4,
        dim=512,
        window=128,
        index_head_dim=128,
    ),
}

_RECURRENT = {
    # Its state size has no default, since Mistral's format calls a Mamba2 "mamba" and gives none.
    "mamba falcon_mamba": _mamba({LINEAR: recurrent.mamba}, always(LINEAR), renames.mamba),
    "jamba": _mamba(
        _hybrid(recurrent.mamba),
        schedules.jamba,
        kv=8,
        mamba_d_state=16,
        attn_layer_period=8,
        attn_layer_offset=4,
    ),
    "zamba": _mamba(
        {LINEAR: recurrent.mamba, "hybrid": recurrent.gqa_and_mamba},
        schedules.unlisted,
        renames.zamba,
        kv=16,
        mamba_d_state=16,
    ),
    "zamba2": _mamba2(
        {LINEAR: recurrent.mamba2, "hybrid": recurrent.gqa_and_mamba2},
        schedules.unlisted,
        renames.zamba,
        mamba_d_state=64,
        mamba_n_heads=8,
    ),
    "mamba2": _mamba2(
        {LINEAR: recurrent.mamba2},
        always(LINEAR),
        renames.mamba2,
        mamba_d_head=64,
        mamba_d_state=128,
        mamba_n_groups=8,
    ),
    "bamba": _mamba2(
        _hybrid(recurrent.mamba2), schedules.listed("attn_layer_indices", LINEAR), kv=8
    ),
    "granitemoehybrid": _mamba2(
        _hybrid(recurrent.mamba2), always(LINEAR), aliases(layer_types="layers_block_type")
    ),
    "falcon_h1": _mamba2(
        {"hybrid": recurrent.gqa_and_mamba2}, always("hybrid"), kv=8, mamba_d_ssm=1024
    ),
    "nemotron_h": _family(
        _hybrid(recurrent.mamba2) | _NOTHING,
        schedules.nemotron_h,
        renames.nemotron_h,
        kv=8,
        attention_head_dim=128,
        conv_kernel=4,
        mamba_ssm_cache_dtype="float32",
    ),
    "qwen3_next qwen3_5_moe_text": _gdn(_hybrid(recurrent.gated_delta_net), kv=2),
    "qwen3_5_text": _gdn(_hybrid(recurrent.gated_delta_net), kv=4),
    "qwen4_exp_text": _gdn(
        _hybrid(recurrent.gated_delta_net_and_ngrams, attention.pooled_gqa)
        | {INDEXED: attention.pooled_gqa},
        kv=2,
        hc_count=4,
        ngram_size=3,
        ple_conv_kernel_size=4,
    ),
    "olmo_hybrid": _family(
        _hybrid(recurrent.gated_delta_net),
        schedules.olmo_hybrid,
        renames.olmo_hybrid,
        linear_conv_kernel_dim=4,
    ),
    "kimi_linear": _family(
        _hybrid(recurrent.kda, attention.mla),
        schedules.kimi,
        renames.kimi,
        rope=64,
        linear_num_heads=32,
        linear_head_dim=128,
        linear_conv_kernel_dim=4,
    ),
    "glm5_next_text": _family(
        _hybrid(recurrent.kda, attention.pooled_mla) | {INDEXED: attention.pooled_mla},
        every(4, LINEAR),
        renames.kimi,
    ),
    "inkling_text": _family(
        dict.fromkeys(["hybrid", "hybrid_sliding"], recurrent.inkling),
        schedules.inkling,
        aliases(sliding_window="sliding_window_size", conv_kernel_size="sconv_kernel_size"),
        kv=8,
        dim=128,
        window=512,
        swa_num_key_value_heads=16,
        swa_head_dim=128,
        conv_kernel_size=4,
    ),
    "zaya": _family(
        dict.fromkeys(["hybrid", "hybrid_sliding"], recurrent.zaya),
        always("hybrid"),
        kv=2,
        dim=128,
        cca_time0=2,
        cca_time1=2,
    ),
    "recurrent_gemma": _family(
        {LINEAR: recurrent.griffin, SLIDING: attention.gqa},
        schedules.griffin,
        aliases(sliding_window="attention_window_size"),
        window=2048,
        conv1d_width=4,
    ),
    "rwkv": _family({LINEAR: recurrent.rwkv}, always(LINEAR)),
    "xlstm": _family({LINEAR: recurrent.xlstm}, always(LINEAR), qk_dim_factor=0.5, v_dim_factor=1),
    "minimax": _family(_hybrid(recurrent.lightning), schedules.minimax, kv=8),
    "lfm2 lfm2_moe": _family(
        {FULL: attention.gqa, "conv": recurrent.short_conv}, schedules.lfm2, kv=8, conv_L_cache=3
    ),
}

FAMILIES = {
    name: family for names, family in (_ATTENTION | _RECURRENT).items() for name in names.split()
}
