"""The decoder that all the models share. They differ only in their attention and their MLPs."""

from torch import Tensor, nn

from kvtransfer_services.engine.attention import Batch
from kvtransfer_services.engine.models.config import Latent, ModelConfig
from kvtransfer_services.engine.models.experts import MixtureOfExperts
from kvtransfer_services.engine.models.gqa import GroupedQueryAttention
from kvtransfer_services.engine.models.layers import MLP, Linear, RMSNorm
from kvtransfer_services.engine.models.mla import LatentAttention
from kvtransfer_services.engine.models.rope import Rotation


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = (
            LatentAttention(config, config.attention, index)
            if isinstance(config.attention, Latent)
            else GroupedQueryAttention(config, config.attention, index)
        )
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = (
            MixtureOfExperts(config, config.mixture)
            if config.mixture and index >= config.mixture.first_layer
            else MLP(config.hidden_size, config.mlp_width, config.mlp_bias)
        )

    def forward(self, x: Tensor, batch: Batch, rotate: Rotation) -> Tensor:
        x = x + self.self_attn.forward(self.input_layernorm(x), batch, rotate)
        return x + self.mlp.forward(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        # Shaped as the output projection, which it also is when the embeddings are tied.
        self.embed_tokens = Linear(config.hidden_size, config.vocab_size)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.layers))
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied = config.tied_embeddings
        self.lm_head = None if tied else Linear(config.hidden_size, config.vocab_size)

    def forward(self, batch: Batch) -> Tensor:
        """Write the batch's KV, and return its hidden states, [tokens, hidden_size]."""
        x = self.embed_tokens.weight[batch.tokens]
        rotate = Rotation(self.config.rope, batch.positions, x.dtype)
        for layer in self.layers:
            x = layer(x, batch, rotate)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return (self.lm_head or self.embed_tokens).forward(self.norm(hidden)).float()
