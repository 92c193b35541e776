"""Grouped-query attention: several query heads share each cached K and V head."""

from torch import Tensor, nn

from kvtransfer_services.engine.attention import Batch, attend
from kvtransfer_services.engine.models.config import GroupedQuery, ModelConfig
from kvtransfer_services.engine.models.layers import Linear
from kvtransfer_services.engine.models.rope import Rotation


class GroupedQueryAttention(nn.Module):
    def __init__(self, config: ModelConfig, shape: GroupedQuery, layer: int) -> None:
        super().__init__()
        size, bias = config.hidden_size, config.attention_bias
        self.layer = layer
        self.head_dim = shape.head_dim
        self.q_proj = Linear(size, config.heads * shape.head_dim, bias)
        self.k_proj = Linear(size, shape.kv_heads * shape.head_dim, bias)
        self.v_proj = Linear(size, shape.kv_heads * shape.head_dim, bias)
        self.o_proj = Linear(config.heads * shape.head_dim, size, bias)

    def forward(self, x: Tensor, batch: Batch, rotate: Rotation) -> Tensor:
        by_head = (len(x), -1, self.head_dim)
        queries = rotate(self.q_proj(x).view(by_head))
        keys = batch.write(self.layer, "k", rotate(self.k_proj(x).view(by_head)))
        values = batch.write(self.layer, "v", self.v_proj(x).view(by_head))
        batch.announce(self.layer)
        mixed = queries.new_empty(queries.shape)
        for segment in batch.segments:
            mixed[segment.rows] = attend(
                queries[segment.rows],
                segment.read(keys),
                segment.read(values),
                segment,
                scale=self.head_dim**-0.5,
            )
        return self.o_proj.forward(mixed.flatten(1))
