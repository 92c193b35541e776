"""The linear layer, the MLPs and the mixture of experts. `weights.py` fills their tensors."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvtransfer_services.engine.models.config import ModelConfig, MoEConfig

# Up to this many rows, a CPU's BLAS is up to twice as fast with the weight on the left.
_FEW_ROWS = 64
# Up to this many tokens, a GPU's matmul only waits for its weights, so more rows cost nothing.
_FEW_TOKENS = 128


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
