"""Every backend's translation, on tensors from vLLM's own specs and allocation.

Decode's steps compare what arrived with what its backend would have written.
"""

import re
from pathlib import Path
from unittest import mock

import pytest
import vllm

from kvtransfer.integrations.vllm import pages
from kvtransfer.transport.ucx import transport as ucx
from tests.checkpoints import random_prompt
from tests.vllm.engines import Engine
from tests.vllm.legs import hand_over

pytestmark = pytest.mark.vllm

CPU = {"backend": "CPU_ATTN", "order": "LBHNC", "block": 32}
SPARSE = {"backend": "FLASHMLA_SPARSE", "block": 64}
LOSSY = {"allow_lossy": True}


@pytest.mark.parametrize("order", ["LBNHC", "LBHNC", "BLHNC", "BLNHC", "BHLNC"])
@pytest.mark.parametrize("backend", ["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"])
def test_gpu_backends_agree_with_the_cpus_real_kernel(gqa, backend, order):
    gpu = {"backend": backend, "order": order}
    hand_over(gqa, gpu, CPU, [131])
    hand_over(gqa, CPU | {"isa": "vec16"}, gpu, [131])


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ({"tp": 2}, {"tp": 4, "order": "LBHNC", "block": 32}),
        ({"tp": 8}, {"tp": 2, "backend": "FLASHINFER"}),
        ({"tp": 2}, {"tp": 8}),
        ({"pp": 2, "tp": 2}, {"pp": 3}),
        ({"pp": 2}, {"tp": 8, "dcp": 2, "interleave": 4}),
        ({"tp": 8, "dcp": 2}, {"tp": 2}),
        ({"backend": "FLASHINFER", "order": "LBHNC", "block": 128, "kernel_block": 32}, {}),
        ({}, {"backend": "FLASHINFER", "order": "LBHNC", "block": 64, "kernel_block": 16}),
        ({"dtype": "fp8"}, {"dtype": "fp8", "backend": "TRITON_ATTN", "block": 32}),
        ({"dtype": "fp8"}, {}),
        ({}, {"dtype": "fp8", **LOSSY}),
        ({"window": 40, "block": 32}, {"window": 40, "tp": 2}),
        ({"window": 40, "pp": 4}, {"window": 40, "pp": 2, "block": 32, "kernel_block": 16}),
        ({}, {"window": 40}),
    ],
    ids=str,
)
def test_k_and_v(gqa, source, target):
    hand_over(gqa, source, target)


@pytest.mark.parametrize(
    ("source", "target", "row_bytes"),
    [
        ({"backend": "FLASHMLA", "block": 64, "tp": 2}, {"backend": "TRITON_MLA"}, 1152),
        (
            {"backend": "TRITON_MLA", "pp": 3},
            {"backend": "FLASHMLA", "block": 64, "tp": 8, "dcp": 8},
            1152,
        ),
        (
            {"backend": "TRITON_MLA", "tp": 4, "dcp": 4},
            {"backend": "TRITON_MLA", "tp": 2, "dcp": 2, "interleave": 16, "pp": 2},
            1152,
        ),
        ({"backend": "FLASHMLA", "block": 64, "dtype": "fp8"}, {"backend": "TRITON_MLA"}, 576),
        (SPARSE, SPARSE | {"block": 128, "order": "BLHNC"}, 1152 + 132),
        (
            SPARSE | {"dtype": "fp8_ds_mla"},
            SPARSE | {"dtype": "fp8_ds_mla", "block": 128, "kernel_block": 64, "tp": 2, "dcp": 2},
            656 + 132,
        ),
        (SPARSE | {"dtype": "fp8_ds_mla"}, SPARSE, 656 + 132),
    ],
    ids=str,
)
def test_mla_and_the_sparse_indexer(latent, source, target, row_bytes):
    assert hand_over(latent, source, target)[-1]["bytes"] == 329 * 3 * row_bytes


@pytest.mark.parametrize(("interleave", "packs"), [(1, True), (64, False)])
def test_dcp_in_whole_blocks_is_read_over_ucx_without_packing(latent, interleave, packs):
    mla = {"backend": "FLASHMLA", "block": 64, "transport": "ucx"}
    with mock.patch.object(ucx, "stage", side_effect=ucx.stage) as stage:
        hand_over(latent, mla, mla | {"tp": 2, "dcp": 2, "interleave": interleave}, [330])
    assert stage.called == packs


def test_indexers_whose_scales_are_exponents_move_only_among_themselves(latent, monkeypatch):
    prompt = random_prompt(50)
    with Engine(latent, **SPARSE) as prefill:
        monkeypatch.setattr(
            pages.deep_gemm, "mqa_logits_use_mx_scales", lambda: True, raising=False
        )
        with Engine(latent, **SPARSE) as decode:
            assert decode.decode(prompt, prefill.prefill(prompt))["route"] == "recomputed"
    hand_over(latent, SPARSE, SPARSE | {"block": 128}, [131])


class TestAnUnknownBackend:
    """Its pages have the shape of FlashAttention's."""

    @pytest.fixture(autouse=True)
    def unknown(self, monkeypatch):
        monkeypatch.delitem(pages._BACKENDS, "TritonAttentionBackend")

    @pytest.mark.parametrize("order", ["LBNHC", "BLHNC"])
    def test_moves_whole_pages_between_equal_geometries(self, gqa, order):
        same = {"backend": "TRITON_ATTN", "tp": 2, "order": order}
        hand_over(gqa, same, same)

    @pytest.mark.parametrize(
        "other", [{"block": 32}, {"tp": 2}, {"order": "LBHNC"}, {"backend": "FLASH_ATTN"}], ids=str
    )
    def test_is_never_guessed(self, gqa, other):
        ours, prompt = {"backend": "TRITON_ATTN"}, random_prompt(50)
        with Engine(gqa, **ours) as prefill, Engine(gqa, **ours | other) as decode:
            assert decode.decode(prompt, prefill.prefill(prompt))["route"] == "recomputed"
            prefill.drain()


def test_every_backend_that_we_name_is_one_of_vllms():
    source = "".join(
        p.read_text() for p in Path(vllm.__file__).parent.glob("v1/attention/backends/**/*.py")
    )
    defined = set(re.findall(r'(?:^class |name=")(\w+Backend)\b', source, re.MULTILINE))
    assert set(pages._BACKENDS) - defined <= {"FlashAttnMLASparseFA4Backend"}  # It came later.
