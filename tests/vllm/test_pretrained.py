"""SmolLM2 between real instances.

In bfloat16 a cold and a warm run of one instance differ. So prompts are whole blocks and one token,
where a warm instance computes exactly what decode does.
"""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.checkpoints import SMOLLM2
from tests.vllm.conftest import SMOL_OPTIONS
from tests.vllm.instances import Instance, handoff_of, tokens_of, vllm_router
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

TOKEN_BYTES = 30 * 2 * 3 * 64 * 2


def counting(first, length=129):
    """A text whose next tokens are beyond doubt, and lost with its KV."""
    text = ", ".join(str(number) for number in range(first, first + 200))
    return AutoTokenizer.from_pretrained(SMOLLM2).encode(text)[:length]


def test_equals_a_warm_single_instance(smol):
    prefill, decode = smol
    prompt, names = counting(100, 257), ("pulls_total", "pull_bytes_total", "pull_seconds_count")
    before = [decode.metric(f"kvtransfer_{name}") for name in names]
    reply = decode.complete(prompt, kv_transfer_params=prefill.prefill(prompt), logprobs=0)
    warm = prefill.complete(prompt, logprobs=0)
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 256
    assert reply["choices"][0]["logprobs"] == warm["choices"][0]["logprobs"]
    assert handoff_of(reply)["route"] == "disaggregated"
    after = [before[0] + 1, before[1] + 256 * TOKEN_BYTES, before[2] + 1]
    wait_until(lambda: [decode.metric(f"kvtransfer_{name}") for name in names] == after)
    prefill.wait_idle()
    decode.wait_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_behind_vllm_router(smol, stream):
    prefill, decode = smol
    prompt, before = counting(300 + stream), decode.metric("kvtransfer_pull_tokens_total")
    with vllm_router(prefill, decode) as router:
        response = router.post(prompt, model="smol", stream=stream)
    parts = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
    tokens = [token for part in parts or [response.text] for token in tokens_of(json.loads(part))]
    assert tokens == prefill.warm(prompt)
    wait_until(lambda: decode.metric("kvtransfer_pull_tokens_total") == before + 128)
    prefill.wait_idle()


def test_decode_maps_prefills_pool(smol):
    prefill, decode = smol
    prompt = counting(400)
    decode.complete(prompt, kv_transfer_params=prefill.prefill(prompt), max_tokens=1)
    rank = re.search(r"Worker\S* pid=(\d+)", decode.output)[1]
    maps = Path("/proc", rank, "maps").read_text()
    assert len(set(re.findall(r" r--s .*(memfd:kvtransfer-\w+)", maps))) == 1


def test_another_dtype_is_refused_by_name_and_computed(smol, half):
    prompt = counting(500)
    reply = half.complete(prompt, kv_transfer_params=smol[0].prefill(prompt))
    assert handoff_of(reply)["route"] == "recomputed"
    assert tokens_of(reply) == half.warm(prompt)
    complaint = next(line for line in half.output.splitlines() if "incompatible_layouts" in line)
    assert "bfloat16" in complaint and "float16" in complaint.replace("bfloat16", "")
    smol[0].wait_idle()


@pytest.mark.skipif(torch.cpu._is_amx_tile_supported(), reason="AMX's bfloat16 pages are opaque")
def test_another_dtype_is_converted_if_asked_for(smol):
    options = *SMOL_OPTIONS, "--dtype", "float16"
    with Instance(SMOLLM2, "kv_consumer", *options, allow_lossy=True, transport="zmq") as decode:
        decode.ready()
        prompt = counting(700)
        reply = decode.complete(prompt, kv_transfer_params=smol[0].prefill(prompt))
    assert (handoff_of(reply)["transport"], handoff_of(reply)["tokens"]) == ("zmq", 128)
    assert tokens_of(reply) == smol[0].warm(prompt)
