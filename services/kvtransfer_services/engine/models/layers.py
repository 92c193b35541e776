"""The layers of a decoder: MLPs, mixtures of experts, and GQA and MLA attention.

`weights.py` fills their tensors. Attention works in two steps, so that KV can be sent in between:
`write` caches the KV of the batch's rows and returns their queries, which `attend` then takes.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvtransfer_services.engine.attention import Batch, Pattern, Segment, attend, attend_in_pieces
from kvtransfer_services.engine.models.config import MLAConfig, ModelConfig, MoEConfig
from kvtransfer_services.engine.models.rope import RotaryEmbedding

# Up to this many rows, a CPU's BLAS is up to twice as fast with the weight on the left.
_FEW_ROWS = 64
# Up to this many tokens, a GPU's matmul only waits for its weights, so more rows cost nothing.
_FEW_TOKENS = 128
_MLA_NORM_EPS = 1e-6  # MLA's own norms do not follow the config's rms_norm_eps.


def declare(*shape: int) -> nn.Parameter:
    """Return a parameter that takes no memory yet, so that a model can be sized before it loads."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Linear(nn.Module):
    """A linear layer that is faster than torch's for a few rows on a CPU."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = declare(outputs, inputs)
        self.bias = declare(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and x.dtype == torch.float32 and len(x) <= _FEW_ROWS):
            return functional.linear(x, self.weight, self.bias)
        y = (self.weight @ x.T).T.contiguous()
        return y if self.bias is None else y.add_(self.bias)


class MLP(nn.Module):
    """Llama's gated MLP (SwiGLU)."""

    def __init__(self, size: int, width: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = Linear(size, width, bias)
        self.up_proj = Linear(size, width, bias)
        self.down_proj = Linear(width, size, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate = functional.silu(self.gate_proj(x), inplace=True)
        return self.down_proj.forward(gate.mul_(self.up_proj(x)))


class GegeluMLP(nn.Module):
    """Phi-3-small's MLP. Gates and the values that they gate alternate in one projection."""

    def __init__(self, size: int, width: int, limit: float) -> None:
        super().__init__()
        self.up_proj = Linear(size, 2 * width, bias=True)
        self.down_proj = Linear(width, size, bias=True)
        self.limit = limit

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up_proj(x).clamp_(max=self.limit).unflatten(1, (-1, 2)).unbind(2)
        gelu = gate * (1.702 * gate).sigmoid()
        return self.down_proj.forward(gelu * (up.clamp(min=-self.limit) + 1))


class MoEGate(nn.Module):
    """Chooses each token's experts. It stays in float32, since rounding would change the choice."""

    def __init__(self, size: int, moe: MoEConfig) -> None:
        super().__init__()
        self.moe = moe
        self.weight = declare(moe.n_routed_experts, size)
        biased = moe.topk_method == "noaux_tc"
        self.e_score_correction_bias = declare(moe.n_routed_experts) if biased else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's experts and their weights, both [tokens, chosen]."""
        moe, bias = self.moe, self.e_score_correction_bias
        logits = functional.linear(x.float(), self.weight)
        scores = logits.sigmoid() if moe.scoring_func == "sigmoid" else logits.softmax(dim=-1)
        # The bias balances load. It changes which experts are chosen, but not their weights.
        ranking = scores if bias is None else scores + bias
        if moe.topk_group < moe.n_group:
            grouped = ranking.view(len(x), moe.n_group, -1)
            group_scores = grouped.topk(1 if bias is None else 2).values.sum(dim=-1)
            dropped = group_scores.topk(moe.n_group - moe.topk_group, largest=False).indices
            members = dropped[..., None].expand(-1, -1, grouped.shape[2])
            ranking = grouped.scatter(1, members, -torch.inf)
        chosen = ranking.flatten(1).topk(moe.num_experts_per_tok, sorted=False).indices
        weights = scores.gather(1, chosen)
        if moe.norm_topk_prob:
            weights = functional.normalize(weights, p=1, dim=-1, eps=1e-20)
        return chosen, weights * moe.routed_scaling_factor


def _gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


class Experts(nn.Module):
    """The routed MLPs of one layer, stacked into two tensors."""

    def __init__(self, size: int, moe: MoEConfig) -> None:
        super().__init__()
        self.gate_up_proj = declare(moe.n_routed_experts, 2 * moe.moe_intermediate_size, size)
        self.down_proj = declare(moe.n_routed_experts, size, moe.moe_intermediate_size)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        most_are_chosen = chosen.numel() >= len(self.down_proj)
        dense = x.is_cuda and len(x) <= _FEW_TOKENS and most_are_chosen
        outputs, rows = (self._dense if dense else self._grouped)(x, chosen)
        return (weights.to(x.dtype)[:, None] @ outputs[rows])[:, 0]

    def _grouped(self, x: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Return the experts' outputs, and the row in them of each of the `chosen`.

        Tokens are sorted by expert, so they make one grouped matmul with no trip to the host.
        """
        experts, order = chosen.flatten().short().sort()
        every = torch.arange(len(self.down_proj), dtype=experts.dtype, device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        both = functional.grouped_mm(x[order // chosen.shape[1]], self.gate_up_proj.mT, offs=ends)
        rows = order.scatter(0, order, torch.arange(len(order), device=x.device))
        outputs = functional.grouped_mm(_gated(both), self.down_proj.mT, offs=ends)
        return outputs, rows.view_as(chosen)

    def _dense(self, x: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Return the same by running every expert on every token, which reads weights faster."""
        both = functional.linear(x, self.gate_up_proj.flatten(0, 1))
        inner = _gated(both.view(len(x), len(self.down_proj), -1)).transpose(0, 1)
        rows = torch.arange(len(x), device=x.device)[:, None].add(chosen, alpha=len(x))
        return (inner @ self.down_proj.mT).flatten(0, 1), rows


class MixtureOfExperts(nn.Module):
    """DeepSeek's MoE layer: each token runs through a few routed MLPs, and the shared ones."""

    def __init__(self, config: ModelConfig, moe: MoEConfig) -> None:
        super().__init__()
        size = config.hidden_size
        shared_width = (moe.n_shared_experts or 0) * moe.moe_intermediate_size
        self.gate = MoEGate(size, moe)
        self.experts = Experts(size, moe)
        self.shared_experts = MLP(size, shared_width, config.mlp_bias) if shared_width else None

    def forward(self, x: Tensor) -> Tensor:
        routed = self.experts.forward(x, *self.gate(x))
        return routed if self.shared_experts is None else routed + self.shared_experts.forward(x)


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
