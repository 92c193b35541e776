import pytest

from kvtransfer.layout import KVLayout
from kvtransfer.model.fingerprint import Side
from kvtransfer_services.router.fleet.compatibility import incompatibilities, spec_of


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
        listed.append((role, spec_of(role, (layout,), bool(lossy))))
    reasons = incompatibilities(Side("in the router", layout.model), listed)
    assert [at for at, reason in enumerate(reasons) if reason] == left_out
    assert all("dtype" in reason for reason in reasons if reason)
