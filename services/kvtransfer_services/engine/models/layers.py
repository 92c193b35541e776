"""The plain layers. They declare their tensors' shapes, and `weights.py` fills them."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def declare(*shape: int) -> nn.Parameter:
    """A parameter that takes no memory yet, so that a model can be sized before it is loaded."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = declare(outputs, inputs)
        self.bias = declare(outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = declare(size)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)


class MLP(nn.Module):
    def __init__(self, size: int, width: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = Linear(size, width, bias)
        self.up_proj = Linear(size, width, bias)
        self.down_proj = Linear(width, size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj.forward(functional.silu(self.gate_proj(x)) * self.up_proj(x))
