from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from kvtransfer_services.engine.models.layers import Experts


@pytest.mark.parametrize("tokens", [1, 20, 129])
def test_experts_equal_a_loop_and_an_unchosen_one_has_no_effect(tokens, device, monkeypatch):
    torch.manual_seed(0)
    experts = Experts(16, SimpleNamespace(n_routed_experts=8, moe_intermediate_size=8)).to_empty(
        device=device
    )
    for weight in experts.parameters():
        weight.normal_(std=0.25)[7] = torch.inf
    x = torch.randn(tokens, 16, device=device)
    shares, chosen = torch.rand(tokens, 7, device=device).topk(3)
    expected = torch.zeros_like(x)
    for row, visits in enumerate(chosen):
        for expert, share in zip(visits, shares[row], strict=True):
            gate, up = (experts.gate_up_proj[expert] @ x[row]).chunk(2)
            expected[row] += share * experts.down_proj[expert] @ (gate * gate.sigmoid() * up)
    grouped_mm, calls = functional.grouped_mm, []
    monkeypatch.setattr(
        functional, "grouped_mm", lambda *a, **k: calls.append(1) or grouped_mm(*a, **k)
    )
    torch.testing.assert_close(experts(x, chosen, shares), expected)
    assert len(calls) == (0 if (device, tokens) == ("cuda", 20) else 2)
