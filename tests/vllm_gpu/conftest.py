"""Every instance of the suite. They start side by side, in about two minutes on 16 cores."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.checkpoints import write_checkpoint
from tests.store.stores import start
from tests.vllm.instances import GpuInstance
from tests.vllm.models import GQA, GRAPHS, MLA, write_hybrid, write_sparse

PREFILL, DECODE, BOTH = "kv_producer", "kv_consumer", "kv_both"
_EAGER = "--enforce-eager"
_FP8 = "--kv-cache-dtype", "fp8", "--attention-config", '{"flash_attn_version":3}', *GRAPHS
_TRITON = "--attention-backend", "TRITON_ATTN", "--block-size", 16, *GRAPHS
_NGRAM = (
    "--speculative-config",
    '{"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":3}',
    *GRAPHS,
)
_HEADS_FIRST = {"VLLM_KV_CACHE_LAYOUT": "LBHNC"}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    return SimpleNamespace(
        llama=write_checkpoint("llama", folder("llama"), **GQA),
        qwen=write_checkpoint("qwen3", folder("qwen"), **GQA),
        mla=write_checkpoint("deepseek_v3", folder("mla"), **MLA),
        window=write_hybrid(folder("window"), **GQA, sliding_window=200),
        sparse=write_sparse(folder("sparse")),
    )


@pytest.fixture(scope="session")
def instances(models):
    """By name. Call `ready` on those that you use."""
    with ExitStack() as stack:
        fleet, qwen = {}, models.qwen

        def add(name, *arguments, **named):
            fleet[name] = stack.enter_context(GpuInstance(*arguments, **named))

        _, store = start(stack.enter_context, "--memory", "1GiB")
        for side, role in (("prefill", PREFILL), ("decode", DECODE)):
            add(f"default {side}", models.llama, role)
            # An instance that names ucx asks vLLM for a block-outer cache.
            add(f"compiled {side}", qwen, role, transport="ucx")
            add(f"mla {side}", models.mla, role, *GRAPHS, transport="ucx")
            add(f"window {side}", models.window, role, *GRAPHS, transport="ucx")
            add(f"sparse {side}", models.sparse, role, _EAGER, transport="ucx")
            add(f"ngram {side}", qwen, role, *_NGRAM, transport="ucx")
        add("gqa prefill", qwen, PREFILL, *GRAPHS)
        add("triton decode", qwen, DECODE, *_TRITON)
        add("ucx decode", qwen, DECODE, *GRAPHS, env=_HEADS_FIRST, transport="ucx")
        add("zmq decode", qwen, DECODE, _EAGER, transport="zmq")
        add("fp8 prefill", qwen, PREFILL, *_FP8, transport="ucx")
        add("fp8 decode", qwen, DECODE, *_FP8, "--block-size", 16)
        add("flashmla decode", models.mla, DECODE, *GRAPHS, "--attention-backend", "FLASHMLA")
        add("store writer", qwen, PREFILL, _EAGER, store=store)
        add("store reader", qwen, PREFILL, _EAGER, "--block-size", 16, store=store)
        for instance in fleet.values():
            instance.settle()
        # These measure what memory is free, so they start last and one at a time.
        measuring = _EAGER, "--gpu-memory-utilization", 0.1
        add("extensible decode", qwen, DECODE, *measuring, pool=None)
        fleet["extensible decode"].settle()
        forced = "--enable-extensible-kv-cache"
        add("extensible", qwen, BOTH, *measuring, forced, pool=None, transport="ucx")
        yield fleet
