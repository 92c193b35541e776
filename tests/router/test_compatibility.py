import pytest

from kvtransfer.layout import KVLayout
from kvtransfer_services.router.compatibility import agreed_model, kind_of, misfits


@pytest.mark.parametrize(
    ("reported", "agreed"),
    [
        ([], "llama/1@own"),
        (["llama/1@x", "llama/1@x", "llama/1@own"], "llama/1@own"),
        (["llama/1@x", "llama/1@y", "llama/1@y"], "llama/1@y"),
        (["llama/2@x", "llama/2@x", "llama/1@y"], "llama/1@y"),
        (["llama/1@x+vllm", "llama/1@x+vllm", "llama/1@own+vllm"], "llama/1@own+vllm"),
        (["llama/2@x"], "llama/1@own"),
    ],
)
def test_the_agreed_model(reported, agreed):
    assert agreed_model("llama/1@own", reported) == agreed


@pytest.mark.parametrize(
    ("fleet", "left_out"),
    [
        ("prefill:bfloat16 decode:bfloat16 decode:float32", []),
        ("prefill:bfloat16 decode:float16:lossy", []),
        ("prefill:bfloat16 decode:float16", [0]),
        ("prefill:float32 decode:bfloat16 decode:bfloat16 decode:float32", [1, 2]),
        ("prefill:float32 prefill:float32 prefill:bfloat16 decode:bfloat16", [0, 1]),
        ("prefill:float32 prefill:bfloat16 decode:bfloat16 decode:bfloat16 decode:float32", [0]),
        ("prefill:float32 prefill:float16", []),
    ],
)
def test_those_who_stay_out_leave_a_fleet_in_which_every_pair_works(model, fleet, left_out):
    listed = []
    for size, (role, dtype, *lossy) in enumerate((each.split(":") for each in fleet.split()), 1):
        layout = KVLayout.from_model(model, block_size=16 * size, dtype=dtype)
        listed.append((role, kind_of(role, (layout,), bool(lossy))))
    reasons = misfits(layout.model, listed)
    assert [at for at, reason in enumerate(reasons) if reason] == left_out
    assert all("dtype" in reason for reason in reasons if reason)
