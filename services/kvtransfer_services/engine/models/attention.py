"""The two attention layers, GQA and MLA.

Each works in two steps, so that KV can be sent in between. `write` caches the KV of the batch's
rows and returns their queries. `attend` then attends those queries to the pool.
"""

import torch
from torch import Tensor, nn

from kvtransfer_services.engine.attention import Batch, Pattern, Segment, attend, attend_in_pieces
from kvtransfer_services.engine.models.config import GQAConfig, MLAConfig, ModelConfig
from kvtransfer_services.engine.models.layers import Linear
from kvtransfer_services.engine.models.rope import RotaryEmbedding

_MLA_NORM_EPS = 1e-6  # MLA's own norms do not follow the config's rms_norm_eps.


class GroupedQueryAttention(nn.Module):
    """GQA: several query heads share each cached K and V head."""

    def __init__(self, config: ModelConfig, shape: GQAConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.shape = layer, shape
        size, dim = config.hidden_size, shape.head_dim
        counts = (config.heads, shape.kv_heads, shape.kv_heads)
        if config.phi3_small:
            self.query_key_value = Linear(size, sum(counts) * dim, shape.qkv_bias)
        else:
            projections = (Linear(size, heads * dim, shape.qkv_bias) for heads in counts)
            self.q_proj, self.k_proj, self.v_proj = projections
        self.packed = config.phi3_small is not None
        self.q_norm = nn.RMSNorm(dim, config.norm_eps) if shape.normed_heads else nn.Identity()
        self.k_norm = nn.RMSNorm(dim, config.norm_eps) if shape.normed_heads else nn.Identity()
        self.o_proj = Linear(config.heads * dim, size, config.attention_bias)

    def write(self, x: Tensor, batch: Batch, rotate: RotaryEmbedding) -> Tensor:
        by_head = (len(x), -1, self.shape.head_dim)
        queries, keys, values = (each.reshape(by_head) for each in self._project(x))
        batch.write(self.layer, "k", rotate(self.k_norm(keys)))
        batch.write(self.layer, "v", values)
        return rotate(self.q_norm(queries))

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        keys, values = batch.plane(self.layer, "k"), batch.plane(self.layer, "v")
        pattern, scale = self.shape.patterns[self.layer], self.shape.scale
        mixed = queries.new_empty(queries.shape)
        for segment in batch.segments:
            rows = segment.rows
            mixed[rows] = attend(queries[rows], keys, values, segment, pattern, scale)
        return self.o_proj.forward(mixed.flatten(1))

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self.packed:
            return self.q_proj(x), self.k_proj(x), self.v_proj(x)
        # Each KV head's key and value follow the queries that share them.
        groups = self.query_key_value(x).view(len(x), self.shape.kv_heads, -1, self.shape.head_dim)
        return groups[:, :, :-2], groups[:, :, -2], groups[:, :, -1]


class LatentAttention(nn.Module):
    """MLA, the multi-head latent attention of DeepSeek-V2 and V3.

    Every head's key and value are linear in one small latent, so only that is cached, with one RoPE
    key that all heads share. `_expanded` and `_absorbed` give the same result at different costs.
    """

    def __init__(self, config: ModelConfig, shape: MLAConfig, layer: int) -> None:
        super().__init__()
        size, heads, bias = config.hidden_size, config.heads, config.attention_bias
        query_dim = shape.nope_dim + shape.rope_dim
        self.layer, self.shape, self.heads = layer, shape, heads
        if shape.query_rank is None:
            self.q_proj = Linear(size, heads * query_dim)
        else:
            self.q_a_proj = Linear(size, shape.query_rank, bias)
            self.q_a_layernorm = nn.RMSNorm(shape.query_rank, _MLA_NORM_EPS)
            self.q_b_proj = Linear(shape.query_rank, heads * query_dim)
        self.kv_a_proj_with_mqa = Linear(size, shape.rank + shape.rope_dim, bias)
        self.kv_a_layernorm = nn.RMSNorm(shape.rank, _MLA_NORM_EPS)
        self.kv_b_proj = Linear(shape.rank, heads * (shape.nope_dim + shape.value_dim))
        self.o_proj = Linear(heads * shape.value_dim, size, bias)

    def write(self, x: Tensor, batch: Batch, rotate: RotaryEmbedding) -> Tensor:
        shape = self.shape
        if shape.query_rank is None:
            queries: Tensor = self.q_proj(x)
        else:
            queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        queries = queries.view(len(x), self.heads, -1)
        queries[..., shape.nope_dim :] = rotate(queries[..., shape.nope_dim :])
        latent, rope_key = self._split(self.kv_a_proj_with_mqa(x)[:, None])
        entries = torch.cat([self.kv_a_layernorm(latent), rotate(rope_key)], dim=-1)
        batch.write(self.layer, "latent", entries)
        return queries

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        plane = batch.plane(self.layer, "latent")
        mixed = queries.new_empty(len(queries), self.heads, self.shape.value_dim)
        for segment in batch.segments:
            form = self._absorbed if segment.single else self._expanded
            mixed[segment.rows] = form(queries[segment.rows], plane, segment)
        return self.o_proj.forward(mixed.flatten(1))

    def _split(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        return entries[..., : self.shape.rank], entries[..., self.shape.rank :]

    def _expanded(self, queries: Tensor, plane: Tensor, segment: Segment) -> Tensor:
        """Attend to each head's rebuilt keys and values. This is faster for many queries."""

        def read(slots: Tensor) -> tuple[Tensor, Tensor]:
            latent, rope_key = self._split(plane.index_select(0, slots))
            both = self.kv_b_proj.forward(latent[:, 0]).view(len(slots), self.heads, -1)
            keys, values = both.split([self.shape.nope_dim, self.shape.value_dim], dim=-1)
            return torch.cat([keys, rope_key.expand(-1, self.heads, -1)], dim=-1), values

        return attend_in_pieces(queries, read, segment, Pattern(), self.shape.scale)

    def _absorbed(self, queries: Tensor, plane: Tensor, segment: Segment) -> Tensor:
        """Project the queries into latent space instead, and attend to the cache in place."""
        shape = self.shape
        weight = self.kv_b_proj.weight.view(self.heads, -1, shape.rank)
        to_key, to_value = weight[:, : shape.nope_dim], weight[:, shape.nope_dim :]
        plain, rotated = queries.split([shape.nope_dim, shape.rope_dim], dim=-1)
        queries = torch.cat([(plain.transpose(0, 1) @ to_key).transpose(0, 1), rotated], dim=-1)
        latent = attend(queries, plane, shape.rank, segment, Pattern(), self.shape.scale)
        return (latent.transpose(0, 1) @ to_value.mT).transpose(0, 1)
