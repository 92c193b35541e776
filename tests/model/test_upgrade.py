"""What the release stored is still found, and its daemons still pair."""

import json
import struct
import subprocess
import sys

import pytest

from kvtransfer.model.checkpoint import Checkpoint
from tests.checkpoints import SMOLLM2, random_prompt, reference_tokens
from tests.cluster import Program, Router, environment
from tests.configs import saved
from tests.release import released
from tests.waiting import wait_until

CPU = "--device", "cpu", "--threads", 1, "--num-blocks", 64
SMOLLM2_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def sampled(folder):
    command = [sys.executable, "-m", "kvtransfer.model.sampled", folder]
    return subprocess.check_output(command, env=environment(), text=True).strip()


def test_revisions_are_those_that_the_release_printed(tmp_path):
    """Never change the expected values."""
    hub = Checkpoint.open(SMOLLM2, SMOLLM2_COMMIT).fingerprint
    assert hub == f"llama/86b0a7e8b3b58389@{SMOLLM2_COMMIT}"
    header = json.dumps({"w": {"dtype": "U8", "shape": [5120], "data_offsets": [0, 5120]}}).encode()
    weights = struct.pack("<Q", len(header)) + header + bytes(range(256)) * 20
    (tmp_path / "model.safetensors").write_bytes(weights)
    assert sampled(tmp_path) == "local-e7b9aa9fe2a43c6a"
    (tmp_path / "adapter_config.json").write_text("{}")
    assert sampled(tmp_path) == "44136fa355b3678a-e7b9aa9fe2a43c6a"


LAYOUTS = """
import json, sys
from kvtransfer import KVLayout, Sharding
from kvtransfer.errors import ConfigError

def described(folder, **how):
    try:
        layout = KVLayout.from_model(folder, **how)
    except ConfigError:
        return None
    groups = [{"chunk": None, "compression": 1} | vars(group) for group in layout.groups]
    return repr((layout.model, layout.replica, layout.replicas, layout.planes)), groups

sharded = {"dtype": "fp8", "sharding": Sharding(tp=2, pp=2), "rank": 3}
print(json.dumps([described(at, **how) for at in sys.argv[1:] for how in ({}, sharded)]))
"""
RELEASED = """deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 mistral4 llama llama4_text mistral
ministral ministral3 mixtral qwen2 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text qwen3
qwen3_vl_text qwen2_moe qwen3_moe qwen3_vl_moe_text gemma gemma2 gemma3_text gemma3n_text
gemma4_text phi3 phi3small"""


def test_the_models_that_the_release_knew_keep_their_fingerprints_and_layouts(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "kv_lora_rank": 8, "qk_rope_head_dim": 2}
    sizes |= {"num_hidden_layers": 6, "num_kv_shared_layers": 2}
    variants = [
        {},
        {"use_sliding_window": True, "max_window_layers": 2},
        {"use_sliding_window": True, "max_window_layers": 2, "sliding_window": 5, "head_dim": 8},
        {"index_head_dim": 8, "index_topk_freq": 2, "num_key_value_heads": 2, "sliding_window": 5},
        {"layer_types": ["chunked_attention", "sliding_attention"] * 3, "attention_chunk_size": 4},
        {"dtype": "bfloat16", "quantization_config": {"kv_cache_quant_algo": "FP8"}},
    ]
    folders = [
        saved(tmp_path / f"{kind}{n}", sizes | variant, model_type=kind)
        for kind in RELEASED.split()
        for n, variant in enumerate(variants)
    ]
    old, new = (
        json.loads(subprocess.check_output([sys.executable, "-c", LAYOUTS, *folders], env=env))
        for env in (environment(**released()), environment())
    )
    assert None not in old and old == new


@pytest.mark.thorough
def test_a_folders_entries_are_found_under_its_old_revision(llama, tmp_path):
    prompt = random_prompt(300)

    def cached_tokens(*options, env=None):
        options += "--disk", tmp_path, "--memory", "16MiB"
        with Program("up", "--model", llama, "--port", 0, *CPU, *options, env=env) as up:
            router = Router(up.wait_for(r"Serving on (\S+)/v1")[1])
            answer = router.complete(prompt, max_tokens=4, ignore_eos=True)
            assert answer["choices"][0]["token_ids"] == reference_tokens(llama, prompt, 4)
            wait_until(lambda: list(tmp_path.glob("entries/" + "?" * 64)))
        wait_until(lambda: not up.family())
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens(env=released()) == 0
    assert cached_tokens("--weights-id", sampled(llama)) == 256
    assert cached_tokens() == 0


@pytest.mark.thorough
@pytest.mark.parametrize("old", ["prefill", "decode", "router"])
@pytest.mark.parametrize("source", ["hub", "folder"])
def test_a_daemon_of_the_release_pairs_with_new_ones(opened, llama, old, source):
    model, named = (SMOLLM2, []) if source == "hub" else (llama, ["--weights-id", sampled(llama)])

    def start(role, *options):
        env = released() if role == old else None
        return opened(Program(role, "--model", model, "--port", 0, *options, env=env))

    workers = {role: start(role, *CPU, *named * (role != old)) for role in ("prefill", "decode")}
    listed = [f"--{r}=" + w.wait_for(r"ready on (\S+)\n")[1] for r, w in workers.items()]
    router = Router(start("router", *listed).wait_for(r"serving on (\S+)\n")[1])
    wait_until(lambda: router.states() == ["ready", "ready"])
    answer = router.complete(prompt := random_prompt(100), max_tokens=4, ignore_eos=True)
    assert answer["choices"][0]["token_ids"] == reference_tokens(model, prompt, 4)
    assert (answer["kv_transfer"]["route"], answer["kv_transfer"]["tokens"]) == (
        "disaggregated",
        99,
    )
