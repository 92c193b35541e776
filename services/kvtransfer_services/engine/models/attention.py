"""The two attention layers, GQA and MLA.

Each works in two steps, so that KV can be sent in between. `write` caches the KV of the batch's
rows and returns their queries. `attend` then attends those queries to the pool.
"""

import torch
from torch import Tensor, nn

from kvtransfer_services.engine.attention import Batch, Pattern, Segment, attend, attend_in_pieces
from kvtransfer_services.engine.models.config import MLAConfig, ModelConfig
from kvtransfer_services.engine.models.layers import Linear
from kvtransfer_services.engine.models.rope import RotaryEmbedding

_MLA_NORM_EPS = 1e-6  # MLA's own norms do not follow the config's rms_norm_eps.


class GroupedQueryAttention(nn.Module):
    """GQA: several query heads share each cached K and V head."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        key, phi = config.key_parts[layer], config.phi3_small
        size, dim = config.hidden_size, key.channels
        self.layer, self.kv_heads, self.head_dim = layer, key.heads, dim
        scale = phi.mup_attn_multiplier / dim if phi and phi.mup_use_scaling else dim**-0.5
        self.pattern = Pattern(scale, key.window, phi.sparsity_of(layer) if phi else None)
        self.packed = phi is not None
        counts = (config.num_attention_heads, key.heads, key.heads)
        bias = config.attention_bias or config.model_type == "qwen2"
        if self.packed:
            self.query_key_value = Linear(size, sum(counts) * dim, bias)
        else:
            self.q_proj, self.k_proj, self.v_proj = (Linear(size, n * dim, bias) for n in counts)
        norm = nn.RMSNorm if config.model_type == "qwen3" else nn.Identity
        self.q_norm, self.k_norm = norm(dim, config.rms_norm_eps), norm(dim, config.rms_norm_eps)
        self.o_proj = Linear(config.num_attention_heads * dim, size, config.attention_bias)

    def write(self, x: Tensor, batch: Batch, rotate: RotaryEmbedding) -> Tensor:
        by_head = (len(x), -1, self.head_dim)
        queries, keys, values = (each.reshape(by_head) for each in self._project(x))
        batch.write(self.layer, "k", rotate(self.k_norm(keys)))
        batch.write(self.layer, "v", values)
        return rotate(self.q_norm(queries))

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        keys, values = batch.planes[self.layer, "k"], batch.planes[self.layer, "v"]
        mixed = queries.new_empty(queries.shape)
        for segment in batch.segments:
            mixed[segment.rows] = attend(queries[segment.rows], keys, values, segment, self.pattern)
        return self.o_proj.forward(mixed.flatten(1))

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self.packed:
            return self.q_proj(x), self.k_proj(x), self.v_proj(x)
        # Each KV head's key and value follow the queries that share them.
        groups = self.query_key_value(x).view(len(x), self.kv_heads, -1, self.head_dim)
        return groups[:, :, :-2], groups[:, :, -2], groups[:, :, -1]


class LatentAttention(nn.Module):
    """MLA, the multi-head latent attention of DeepSeek-V2 and V3.

    Every head's key and value are linear in one small latent, so only that is cached, with one RoPE
    key that all heads share. `_expanded` and `_absorbed` give the same result at different costs.
    """

    def __init__(self, config: ModelConfig, shape: MLAConfig, layer: int) -> None:
        super().__init__()
        size, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        self.layer, self.heads, self.rank = layer, heads, shape.kv_lora_rank
        self.nope_dim, rope_dim = shape.qk_nope_head_dim, shape.qk_rope_head_dim
        self.value_dim, self.query_rank = shape.v_head_dim, shape.q_lora_rank
        query_dim = self.nope_dim + rope_dim
        self.pattern = Pattern(query_dim**-0.5 * config.rope.softmax_gain)
        if self.query_rank is None:
            self.q_proj = Linear(size, heads * query_dim)
        else:
            self.q_a_proj = Linear(size, self.query_rank, bias)
            self.q_a_layernorm = nn.RMSNorm(self.query_rank, _MLA_NORM_EPS)
            self.q_b_proj = Linear(self.query_rank, heads * query_dim)
        self.kv_a_proj_with_mqa = Linear(size, self.rank + rope_dim, bias)
        self.kv_a_layernorm = nn.RMSNorm(self.rank, _MLA_NORM_EPS)
        self.kv_b_proj = Linear(self.rank, heads * (self.nope_dim + self.value_dim))
        self.o_proj = Linear(heads * self.value_dim, size, bias)

    def write(self, x: Tensor, batch: Batch, rotate: RotaryEmbedding) -> Tensor:
        if self.query_rank is None:
            queries: Tensor = self.q_proj(x)
        else:
            queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        queries = queries.view(len(x), self.heads, -1)
        queries[..., self.nope_dim :] = rotate(queries[..., self.nope_dim :])
        latent, rope_key = self.kv_a_proj_with_mqa(x)[:, None].tensor_split([self.rank], dim=-1)
        entries = torch.cat([self.kv_a_layernorm(latent), rotate(rope_key)], dim=-1)
        batch.write(self.layer, "latent", entries)
        return queries

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        plane = batch.planes[self.layer, "latent"]
        mixed = queries.new_empty(len(queries), self.heads, self.value_dim)
        for segment in batch.segments:
            form = self._absorbed if segment.single else self._expanded
            mixed[segment.rows] = form(queries[segment.rows], plane, segment)
        return self.o_proj.forward(mixed.flatten(1))

    def _expanded(self, queries: Tensor, plane: Tensor, segment: Segment) -> Tensor:
        """Attend to each head's rebuilt keys and values. This is faster for many queries."""

        def read(slots: Tensor) -> tuple[Tensor, Tensor]:
            latent, rope_key = plane.index_select(0, slots).tensor_split([self.rank], dim=-1)
            both = self.kv_b_proj.forward(latent[:, 0]).view(len(slots), self.heads, -1)
            keys, values = both.tensor_split([self.nope_dim], dim=-1)
            return torch.cat([keys, rope_key.expand(-1, self.heads, -1)], dim=-1), values

        return attend_in_pieces(queries, read, segment, self.pattern)

    def _absorbed(self, queries: Tensor, plane: Tensor, segment: Segment) -> Tensor:
        """Project the queries into latent space instead, and attend to the cache in place."""
        weight = self.kv_b_proj.weight.view(self.heads, -1, self.rank)
        to_key, to_value = weight.tensor_split([self.nope_dim], dim=1)
        plain, rotated = queries.tensor_split([self.nope_dim], dim=-1)
        queries = torch.cat([(plain.transpose(0, 1) @ to_key).transpose(0, 1), rotated], dim=-1)
        latent = attend(queries, plane, self.rank, segment, self.pattern)
        return (latent.transpose(0, 1) @ to_value.mT).transpose(0, 1)
