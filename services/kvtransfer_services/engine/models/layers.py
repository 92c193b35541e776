"""The plain layers. They declare their tensors' shapes, and `weights.py` fills them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvtransfer_services.engine.models.config import ModelConfig, MoEConfig

# For this few, a CPU's BLAS is up to twice as fast with the weight on the left.
_FEW_ROWS = 64


def declare(*shape: int) -> nn.Parameter:
    """A parameter that takes no memory yet, so that a model can be sized before it is loaded."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = declare(outputs, inputs)
        self.bias = declare(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and x.dtype == torch.float32 and len(x) <= _FEW_ROWS):
            return functional.linear(x, self.weight, self.bias)
        y = (self.weight @ x.T).T.contiguous()
        return y if self.bias is None else y.add_(self.bias)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = declare(size)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)


class LayerNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias = declare(size), declare(size)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class MLP(nn.Module):
    def __init__(self, size: int, width: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = Linear(size, width, bias)
        self.up_proj = Linear(size, width, bias)
        self.down_proj = Linear(width, size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj.forward(
            functional.silu(self.gate_proj(x), inplace=True).mul_(self.up_proj(x))
        )


class GegeluMLP(nn.Module):
    """Phi-3-small's. Its gates and the values that they gate alternate in one projection."""

    def __init__(self, size: int, width: int, limit: float) -> None:
        super().__init__()
        self.up_proj = Linear(size, 2 * width, bias=True)
        self.down_proj = Linear(width, size, bias=True)
        self.limit = limit

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up_proj(x).clamp_(max=self.limit).unflatten(1, (-1, 2)).unbind(2)
        gelu = gate * (1.702 * gate).sigmoid()
        return self.down_proj.forward(gelu * (up.clamp(min=-self.limit) + 1))


# Up to here a GPU spends a matmul waiting for its weights, so more rows cost nothing.
_FEW_TOKENS = 128


class MoEGate(nn.Module):
    """Chooses experts. Its tensors stay in float32, since rounding would change the choice."""

    def __init__(self, size: int, mixture: MoEConfig) -> None:
        super().__init__()
        self.mixture = mixture
        self.weight = declare(mixture.experts, size)
        biased = mixture.method == "noaux_tc"
        self.e_score_correction_bias = declare(mixture.experts) if biased else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their shares, both [tokens, chosen]."""
        mixture, bias = self.mixture, self.e_score_correction_bias
        logits = functional.linear(x.float(), self.weight)
        scores = logits.sigmoid() if mixture.scoring == "sigmoid" else logits.softmax(dim=-1)
        # The bias balances load: it sways who is chosen, and never their shares.
        merit = scores if bias is None else scores + bias
        if mixture.groups_chosen < mixture.groups:
            grouped = merit.view(len(x), mixture.groups, -1)
            group_merit = grouped.topk(1 if bias is None else 2).values.sum(dim=-1)
            losers = group_merit.topk(mixture.groups - mixture.groups_chosen, largest=False).indices
            merit = grouped.scatter(
                1, losers[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf
            )
        chosen = merit.flatten(1).topk(mixture.chosen, sorted=False).indices
        shares = scores.gather(1, chosen)
        if mixture.normalise:
            shares = functional.normalize(shares, p=1, dim=-1, eps=1e-20)
        return chosen, shares * mixture.scale


def _gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


class Experts(nn.Module):
    def __init__(self, size: int, mixture: MoEConfig) -> None:
        super().__init__()
        self.gate_up_proj = declare(mixture.experts, 2 * mixture.width, size)
        self.down_proj = declare(mixture.experts, size, mixture.width)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        most_are_visited = chosen.numel() >= len(self.down_proj)
        dense = x.is_cuda and len(x) <= _FEW_TOKENS and most_are_visited
        outputs, rows = (self._dense if dense else self._grouped)(x, chosen)
        return (shares.to(x.dtype)[:, None] @ outputs[rows])[:, 0]

    def _grouped(self, x: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The experts' outputs, and the row in them of each of the `chosen`.

        Sorted by expert, the visits make one grouped matmul, with no trip to the host.
        """
        experts, order = chosen.flatten().short().sort()
        every = torch.arange(len(self.down_proj), dtype=experts.dtype, device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        both = functional.grouped_mm(x[order // chosen.shape[1]], self.gate_up_proj.mT, offs=ends)
        rows = order.scatter(0, order, torch.arange(len(order), device=x.device))
        outputs = functional.grouped_mm(_gated(both), self.down_proj.mT, offs=ends)
        return outputs, rows.view_as(chosen)

    def _dense(self, x: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The same, by running every expert on every token. Plain matmuls read weights faster."""
        both = functional.linear(x, self.gate_up_proj.flatten(0, 1))
        inner = _gated(both.view(len(x), len(self.down_proj), -1)).transpose(0, 1)
        rows = torch.arange(len(x), device=x.device)[:, None].add(chosen, alpha=len(x))
        return (inner @ self.down_proj.mT).flatten(0, 1), rows

    def unstacked(self) -> dict[str, Tensor]:
        """Views of the stacked tensors, under the names that the makers' checkpoints use."""
        views = {}
        for expert, down in enumerate(self.down_proj):
            gate, up = self.gate_up_proj[expert].chunk(2)
            for name, view in (("gate", gate), ("up", up), ("down", down)):
                views[f"{expert}.{name}_proj.weight"] = view
        return views


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig, mixture: MoEConfig) -> None:
        super().__init__()
        size, shared_width = config.hidden_size, mixture.shared * mixture.width
        self.gate = MoEGate(size, mixture)
        self.experts = Experts(size, mixture)
        self.shared_experts = MLP(size, shared_width, config.mlp_bias) if shared_width else None

    def forward(self, x: Tensor) -> Tensor:
        routed = self.experts.forward(x, *self.gate(x))
        return routed if self.shared_experts is None else routed + self.shared_experts.forward(x)
