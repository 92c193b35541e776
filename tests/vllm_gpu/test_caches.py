"""Each kind of cache that we move, between real vLLM instances on one Hopper GPU."""

import pytest

from tests.checkpoints import write_checkpoint
from tests.vllm.answers import check_pair
from tests.vllm.models import GQA, GRAPHS, MLA, NGRAM, write_hybrid, write_sparse
from tests.vllm_gpu.pairs import DECODE, EAGER, GQA_ROW, LAYERS, PREFILL, Fleet, every_token

pytestmark = [pytest.mark.vllm_gpu, pytest.mark.timeout(1200)]

MLA_ROW, INDEXER_ROW, WINDOW = 576 * 2, 128 + 4, 200
FP8 = "--kv-cache-dtype", "fp8", "--attention-config", '{"flash_attn_version":3}', *GRAPHS


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """An instance that names ucx has a block-outer cache."""
    folder = tmp_path_factory.mktemp
    llama = write_checkpoint("llama", folder("llama"), **GQA)
    qwen = write_checkpoint("qwen3", folder("qwen"), **GQA)
    mla = write_checkpoint("deepseek_v3", folder("mla"), **MLA)
    window = write_hybrid(folder("window"), **GQA, sliding_window=WINDOW)
    sparse = write_sparse(folder("sparse"))
    with Fleet() as fleet:
        for side, role in (("prefill", PREFILL), ("decode", DECODE)):
            fleet.add(f"gqa {side}", llama, role)
            fleet.add(f"mla {side}", mla, role, *GRAPHS, transport="ucx")
            fleet.add(f"window {side}", window, role, *GRAPHS, transport="ucx")
            fleet.add(f"sparse {side}", sparse, role, EAGER, transport="ucx")
            fleet.add(f"ngram {side}", qwen, role, *NGRAM, *GRAPHS, transport="ucx")
        fleet.add("fp8 prefill", qwen, PREFILL, *FP8, transport="ucx")
        fleet.add("fp8 decode", qwen, DECODE, *FP8, "--block-size", 16)
        fleet.add("flashmla decode", mla, DECODE, *GRAPHS, "--attention-backend", "FLASHMLA")
        fleet.settle()
        yield fleet


def test_gqa(fleet):
    check_pair(fleet["gqa prefill"], fleet["gqa decode"], "local", every_token(GQA_ROW), "gqa")


def test_mla(fleet):
    check_pair(fleet["mla prefill"], fleet["mla decode"], "ucx", every_token(MLA_ROW), "mla")


def test_mla_between_unlike_backends(fleet):
    pair = fleet["mla prefill"], fleet["flashmla decode"]
    check_pair(*pair, "local", every_token(MLA_ROW), "mla, unlike backends")


def test_fp8_between_unlike_blocks(fleet):
    assert fleet.block_size("fp8 prefill") != fleet.block_size("fp8 decode")
    pair = fleet["fp8 prefill"], fleet["fp8 decode"]
    check_pair(*pair, "local", every_token(GQA_ROW // 2), "fp8, unlike blocks")


def test_windows_move_only_their_live_tokens(fleet):
    def size(tokens):
        return LAYERS // 2 * (tokens + min(tokens, WINDOW - 1)) * GQA_ROW

    check_pair(fleet["window prefill"], fleet["window decode"], "ucx", size, "windows")


def test_the_sparse_indexer(fleet):
    pair = fleet["sparse prefill"], fleet["sparse decode"]
    check_pair(*pair, "ucx", every_token(MLA_ROW + INDEXER_ROW), "the indexer")


def test_speculation(fleet):
    pair = fleet["ngram prefill"], fleet["ngram decode"]
    check_pair(*pair, "ucx", every_token(GQA_ROW), "speculation")
    assert pair[1].metric("spec_decode_num_drafts_total") > 0
