"""The decoder that all the models share. They differ only in their attention, MLPs and norms."""

import math

import torch
from torch import Tensor, nn

from kvtransfer_services.engine.attention import Batch
from kvtransfer_services.engine.models.config import ModelConfig
from kvtransfer_services.engine.models.layers import (
    MLP,
    GegeluMLP,
    GroupedQueryAttention,
    LatentAttention,
    Linear,
    MixtureOfExperts,
)
from kvtransfer_services.engine.models.rope import RotaryEmbedding

_MASKED_LOGIT = -1e30


def _norm(config: ModelConfig) -> nn.Module:
    kind = nn.LayerNorm if config.phi3_small else nn.RMSNorm
    return kind(config.hidden_size, config.rms_norm_eps)


def _mlp(config: ModelConfig, index: int) -> nn.Module:
    if config.moe and index >= config.moe.first_k_dense_replace:
        return MixtureOfExperts(config, config.moe)
    if phi := config.phi3_small:
        return GegeluMLP(config.hidden_size, config.intermediate_size, phi.gegelu_limit or math.inf)
    return MLP(config.hidden_size, config.intermediate_size, config.mlp_bias)


class DecoderLayer(nn.Module):
    """One transformer layer. It announces its KV as soon as that is written."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index, self.is_last = index, index == config.num_hidden_layers - 1
        self.input_layernorm = _norm(config)
        self.self_attn = (
            LatentAttention(config, config.mla, index)
            if config.mla
            else GroupedQueryAttention(config, index)
        )
        self.post_attention_layernorm = _norm(config)
        self.mlp = _mlp(config, index)

    def forward(self, x: Tensor, batch: Batch, rotate: RotaryEmbedding) -> Tensor:
        queries = self.self_attn.write(self.input_layernorm(x), batch, rotate)
        batch.announce(self.index)
        if not self.is_last or len(batch.wanted_rows) == len(x):
            return self._finish(x, queries, batch)
        # No KV depends on the rest of the last layer, so only logits need it.
        if rows := batch.wanted_rows:
            x[rows] = self._finish(x[rows], queries[rows], batch.narrowed())
        return x

    def _finish(self, x: Tensor, queries: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn.attend(queries, batch)
        return x.add_(self.mlp(self.post_attention_layernorm(x)))


class Decoder(nn.Module):
    """A whole model. Its tensors take no memory until `weights.py` loads them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        size, vocab_size = config.hidden_size, config.vocab_size
        with torch.device("meta"):
            # The embedding is shaped as the output projection, which it also is if they are tied.
            self.embed_tokens = Linear(size, vocab_size)
            layers = range(config.num_hidden_layers)
            self.layers = nn.ModuleList(DecoderLayer(config, index) for index in layers)
            self.norm = _norm(config)
            self.lm_head = None if config.tie_word_embeddings else Linear(size, vocab_size)
        self.requires_grad_(False)

    def forward(self, batch: Batch) -> Tensor:
        """Write the batch's KV, and return hidden states. Only the wanted rows are final."""
        x = self.embed_tokens.weight[batch.tokens]
        if phi := self.config.phi3_small:
            x *= phi.mup_embedding_multiplier or 1.0
        rotate = RotaryEmbedding(self.config.rope, batch.positions, x.dtype)
        for layer in self.layers:
            x = layer(x, batch, rotate)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits = (self.lm_head or self.embed_tokens).forward(self.norm(hidden)).float()
        if phi := self.config.phi3_small:
            logits *= 1 / (phi.mup_width_multiplier or 1.0)
            logits[:, phi.dummy_token_indices or []] = _MASKED_LOGIT
        return logits
