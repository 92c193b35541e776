"""The usual fields, for architectures whose configs have names or rules of their own."""

from collections.abc import Callable

from kvtransfer.errors import UnsupportedModelError
from kvtransfer.model.families.base import Config, Layer

_OWN_HEADS = {"num_key_value_heads": None, "head_dim": None}
_SIZES = "num_hidden_layers", "num_attention_heads", "hidden_size"


def aliases(**usual: str) -> Callable[[Layer], Config]:
    """Read each usual field from the named one, where the config has that."""
    return lambda model: {name: model.get(own) for name, own in usual.items() if model.get(own)}


def no_head_dim(model: Layer) -> Config:
    """A head always has `hidden_size / num_attention_heads` channels."""
    return {"head_dim": None}


def mha(*sizes: str) -> Callable[[Layer], Config]:
    """Each query head has a KV head. `sizes` are the names of the layers, heads and width."""

    def rename(model: Layer) -> Config:
        if model.get("is_encoder_decoder") or model.get("add_cross_attention"):
            raise UnsupportedModelError(
                f"this {model.get('model_type')} model attends to an encoder, whose cache "
                "no prompt determines; only a decoder by itself is derived"
            )
        names = zip(_SIZES, sizes or _SIZES, strict=True)
        return _OWN_HEADS | {name: model.first(name, own) for name, own in names}

    return rename


gpt2 = mha("n_layer", "n_head", "n_embd")


def bloom(model: Layer) -> Config:
    return gpt2(model.having(**aliases(hidden_size="n_embed")(model)))


def bert(model: Layer) -> Config:
    if not model.get("is_decoder"):
        raise UnsupportedModelError(
            f"this {model.get('model_type')} model is an encoder, since is_decoder is not true, "
            "and so it keeps no cache"
        )
    return mha()(model)


def decoder(*sizes: str) -> Callable[[Layer], Config]:
    """`mha` for the decoder of a pair, whose usual fields are the encoder's."""
    alone = {"num_hidden_layers": None, "num_attention_heads": None, "add_cross_attention": False}
    return lambda model: mha(*sizes)(model.having(**alone))


bart = decoder("decoder_layers", "decoder_attention_heads", "d_model")
prophetnet = decoder("num_decoder_layers", "num_decoder_attention_heads", "hidden_size")


def gpt_bigcode(model: Layer) -> Config:
    return {**gpt2(model), "num_key_value_heads": 1 if model.get("multi_query", True) else None}


def falcon(model: Layer) -> Config:
    heads = 1 if model.get("multi_query", True) else None
    heads = model.get("num_kv_heads") if model.get("new_decoder_architecture") else heads
    return {"num_key_value_heads": heads, "head_dim": None}


def chatglm(model: Layer) -> Config:
    heads = model["multi_query_group_num"] if model.get("multi_query_attention") else None
    return _OWN_HEADS | {"num_hidden_layers": model["num_layers"], "num_key_value_heads": heads}


def dbrx(model: Layer) -> Config:
    heads = model.get("attn_config", {}).get("kv_n_heads", 1)
    return {**mha("n_layers", "n_heads", "d_model")(model), "num_key_value_heads": heads}


def modernbert(model: Layer) -> Config:
    half = (model.get("local_attention", 128) or 0) // 2
    return _OWN_HEADS | {"sliding_window": model.get("sliding_window", half)}


def hrm(model: Layer) -> Config:
    """The layers run in cycles, and each pass has a cache of its own."""
    stack = model.first("num_layers_per_stack", "num_hidden_layers")
    passes = model["H_cycles"] * (model["L_cycles"] + 1)
    return {"num_hidden_layers": stack * passes, "num_key_value_heads": None}


def deepseek(model: Layer) -> Config:
    """All layers are alike, whatever else the config lists."""
    return {"layer_types": None, "num_kv_shared_layers": 0}


def longcat(model: Layer) -> Config:
    """Each of its layers has two attentions, which count as layers here."""
    return {"num_hidden_layers": 2 * model["num_layers"]} if model.get("num_layers") else {}


def nemotron_nas(model: Layer) -> Config:
    """Each layer has its own number of heads, or no attention."""
    blocks = [block["attention"] for block in model.get("block_configs")]
    if any(block.get("window_length") for block in blocks):
        raise UnsupportedModelError("this nemotron-nas model has windows, which are not derived")
    groups = [None if at.get("no_op") else at.get("n_heads_in_group") for at in blocks]
    heads = {i: model["num_attention_heads"] // size for i, size in enumerate(groups) if size}
    return {
        "layer_types": ["full_attention" if size else "mlp" for size in groups],
        "per_layer_config": {i: {"num_key_value_heads": count} for i, count in heads.items()},
    }


def minimax_m3(model: Layer) -> Config:
    size = (model.get("sparse_attention_config") or {}).get("sparse_index_dim")
    return {"index_head_dim": size} if size else {}


def deepseek_v4(model: Layer) -> Config:
    rates = model.get("compress_rates") or {}
    kinds = {"csa": "compressed_sparse_attention", "hca": "heavily_compressed_attention"}
    usual = {"csa": 4, "hca": 128}
    return {
        f"compress_rate_{name}": model.get(f"compress_rate_{name}") or rates.get(kind, usual[name])
        for name, kind in kinds.items()
    }


mamba = aliases(
    mamba_expand="expand",
    mamba_d_conv="conv_kernel",
    mamba_d_state="state_size",
    mamba_d_inner="intermediate_size",  # It counts before `expand`, as in Falcon-Mamba-7B.
)


def mamba2(model: Layer) -> Config:
    own = aliases(mamba_n_heads="num_heads", mamba_d_head="head_dim", mamba_n_groups="n_groups")
    return {**mamba(model), **own(model)}


def nemotron_h(model: Layer) -> Config:
    kinds = model.get("layer_types") or model.get("layers_block_type")
    return {
        "layer_types": kinds,
        "num_hidden_layers": len(kinds or model.get("hybrid_override_pattern")),
        "head_dim": model.first("head_dim", "attention_head_dim"),
        "mamba_n_heads": model["mamba_num_heads"],
        "mamba_d_head": model["mamba_head_dim"],
        "mamba_d_state": model["ssm_state_size"],
        "mamba_n_groups": model.first("mamba_n_groups", "n_groups"),
        "mamba_d_conv": model.first("mamba_d_conv", "conv_kernel"),
    }


def zamba(model: Layer) -> Config:
    """Its attention reads the embeddings too, and so is twice as wide."""
    usual = 2 * model["hidden_size"] // model["num_attention_heads"]
    return {
        "head_dim": model.get("attention_head_dim") or model.get("head_dim") or usual,
        "layer_types": model.get("layers_block_type"),
        **aliases(mamba_n_heads="n_mamba_heads", mamba_n_groups="mamba_ngroups")(model),
    }


def kimi(model: Layer) -> Config:
    if model.get("dsa_config"):
        raise UnsupportedModelError(
            f"this {model.get('model_type')} model has a dsa_config, whose indexer's cache "
            "cannot be derived; declare it with KVLayout.from_parts"
        )
    own = Layer(model.get("linear_attn_config") or {}, model.dtype, model.served)
    names = {"linear_num_heads": "num_heads", "linear_head_dim": "head_dim"}
    return aliases(**names, linear_conv_kernel_dim="short_conv_kernel_size")(own)


def olmo_hybrid(model: Layer) -> Config:
    heads = model.first("linear_num_key_heads", "num_attention_heads")
    keys = model.get("linear_key_head_dim") or 3 * model["hidden_size"] // (4 * heads)
    return {
        "linear_num_key_heads": heads,
        "linear_num_value_heads": model.first("linear_num_value_heads", "num_attention_heads"),
        "linear_key_head_dim": keys,
        "linear_value_head_dim": model.get("linear_value_head_dim") or 2 * keys,
    }
