"""DeepSeek's mixture of experts: each token visits a few routed MLPs, and the shared ones."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvtransfer_services.engine.models.config import Mixture, ModelConfig
from kvtransfer_services.engine.models.layers import MLP, declare


class Gate(nn.Module):
    """Chooses experts. Its tensors stay in float32, since rounding would change the choice."""

    def __init__(self, size: int, mixture: Mixture) -> None:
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
        chosen = merit.flatten(1).topk(mixture.chosen).indices
        shares = scores.gather(1, chosen)
        if mixture.normalise:
            shares = functional.normalize(shares, p=1, dim=-1, eps=1e-20)
        return chosen, shares * mixture.scale


class Experts(nn.Module):
    def __init__(self, size: int, mixture: Mixture) -> None:
        super().__init__()
        self.gate_up_proj = declare(mixture.experts, 2 * mixture.width, size)
        self.down_proj = declare(mixture.experts, size, mixture.width)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        # Sorted by expert, the visits make one grouped matmul, with no trip to the host.
        experts, order = chosen.flatten().sort()
        every = torch.arange(len(self.down_proj), device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        visits = x[order // chosen.shape[1]]
        gate, up = functional.grouped_mm(visits, self.gate_up_proj.mT, offs=ends).chunk(2, dim=-1)
        outputs = functional.grouped_mm(functional.silu(gate) * up, self.down_proj.mT, offs=ends)
        by_token = visits.index_copy_(0, order, outputs).view(*chosen.shape, -1)
        return (shares.to(x.dtype)[:, None] @ by_token)[:, 0]

    def unstacked(self) -> dict[str, Tensor]:
        """Views of the stacked tensors, under the names that the makers' checkpoints use."""
        views = {}
        for expert, down in enumerate(self.down_proj):
            gate, up = self.gate_up_proj[expert].chunk(2)
            for name, view in (("gate", gate), ("up", up), ("down", down)):
                views[f"{expert}.{name}_proj.weight"] = view
        return views


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig, mixture: Mixture) -> None:
        super().__init__()
        size, shared_width = config.hidden_size, mixture.shared * mixture.width
        self.gate = Gate(size, mixture)
        self.experts = Experts(size, mixture)
        self.shared_experts = MLP(size, shared_width, config.mlp_bias) if shared_width else None

    def forward(self, x: Tensor) -> Tensor:
        routed = self.experts.forward(x, *self.gate(x))
        return routed if self.shared_experts is None else routed + self.shared_experts.forward(x)
