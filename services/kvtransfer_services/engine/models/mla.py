"""Multi-head latent attention (DeepSeek-V2 and V3).

Every head's key and value are linear in one small latent, so only that is cached, with one RoPE
key that all heads share. The two functions at the end compute the same thing at different costs.
"""

import torch
from torch import Tensor, nn

from kvtransfer_services.engine.attention import Batch, Pattern, Segment, attend, attend_in_pieces
from kvtransfer_services.engine.models.config import Latent, ModelConfig
from kvtransfer_services.engine.models.layers import Linear, RMSNorm
from kvtransfer_services.engine.models.rope import Rotation

# The norms inside attention do not follow the config's rms_norm_eps.
_NORM_EPS = 1e-6


class LatentAttention(nn.Module):
    def __init__(self, config: ModelConfig, shape: Latent, layer: int) -> None:
        super().__init__()
        size, heads, bias = config.hidden_size, config.heads, config.attention_bias
        query_dim = shape.nope_dim + shape.rope_dim
        self.layer, self.shape, self.heads = layer, shape, heads
        self.scale = query_dim**-0.5 * config.rope.sharpening(config.rope.mscale_all_dim) ** 2
        if shape.query_rank is None:
            self.q_proj = Linear(size, heads * query_dim)
        else:
            self.q_a_proj = Linear(size, shape.query_rank, bias)
            self.q_a_layernorm = RMSNorm(shape.query_rank, _NORM_EPS)
            self.q_b_proj = Linear(shape.query_rank, heads * query_dim)
        self.kv_a_proj_with_mqa = Linear(size, shape.rank + shape.rope_dim, bias)
        self.kv_a_layernorm = RMSNorm(shape.rank, _NORM_EPS)
        self.kv_b_proj = Linear(shape.rank, heads * (shape.nope_dim + shape.value_dim))
        self.o_proj = Linear(heads * shape.value_dim, size, bias)

    def write(self, x: Tensor, batch: Batch, rotate: Rotation) -> Tensor:
        """Cache the rows' KV, and return their queries."""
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
        """Rebuild each head's keys and values. That pays when many queries share them."""

        def read(slots: Tensor) -> tuple[Tensor, Tensor]:
            latent, rope_key = self._split(plane.index_select(0, slots))
            both = self.kv_b_proj.forward(latent[:, 0]).view(len(slots), self.heads, -1)
            keys, values = both.split([self.shape.nope_dim, self.shape.value_dim], dim=-1)
            return torch.cat([keys, rope_key.expand(-1, self.heads, -1)], dim=-1), values

        return attend_in_pieces(queries, read, segment, Pattern(), self.scale)

    def _absorbed(self, queries: Tensor, plane: Tensor, segment: Segment) -> Tensor:
        """Carry the query into latent space instead, and attend to the cache as it lies."""
        shape = self.shape
        weight = self.kv_b_proj.weight.view(self.heads, -1, shape.rank)
        to_key, to_value = weight[:, : shape.nope_dim], weight[:, shape.nope_dim :]
        plain, rotated = queries.split([shape.nope_dim, shape.rope_dim], dim=-1)
        queries = torch.cat([(plain.transpose(0, 1) @ to_key).transpose(0, 1), rotated], dim=-1)
        latent = attend(queries, plane, shape.rank, segment, Pattern(), self.scale)
        return (latent.transpose(0, 1) @ to_value.mT).transpose(0, 1)
