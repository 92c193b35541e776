"""Grouped-query attention: several query heads share each cached K and V head."""

from torch import Tensor, nn

from kvtransfer_services.engine.attention import Batch, attend
from kvtransfer_services.engine.models.config import GroupedQuery, ModelConfig
from kvtransfer_services.engine.models.layers import Linear, RMSNorm
from kvtransfer_services.engine.models.rope import Rotation


class GroupedQueryAttention(nn.Module):
    def __init__(self, config: ModelConfig, shape: GroupedQuery, layer: int) -> None:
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
        self.q_norm = RMSNorm(dim, config.norm_eps) if shape.normed_heads else nn.Identity()
        self.k_norm = RMSNorm(dim, config.norm_eps) if shape.normed_heads else nn.Identity()
        self.o_proj = Linear(config.heads * dim, size, config.attention_bias)

    def write(self, x: Tensor, batch: Batch, rotate: Rotation) -> Tensor:
        """Cache the rows' KV, and return their queries."""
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
