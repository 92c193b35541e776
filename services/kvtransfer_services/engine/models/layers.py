"""The plain layers. They declare their tensors' shapes, and `weights.py` fills them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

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
