"""What is refused at start-up, and in which words."""

import socket
import subprocess
import sys
from fractions import Fraction
from functools import partial
from unittest import mock

import pytest
import torch
from vllm import SamplingParams, envs
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_kv_connector_cache_layout
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.request import Request

from kvtransfer.errors import ConfigError
from kvtransfer.integrations.vllm import pages, startup
from kvtransfer.integrations.vllm.groups import group_of
from kvtransfer.integrations.vllm.identity import LoraNames, PromptBuilder
from kvtransfer.integrations.vllm.startup import Settings, check_supported
from kvtransfer.layout import Sharding
from kvtransfer.transport.ucx import rdma
from tests.checkpoints import random_prompt, write_checkpoint
from tests.cluster import environment
from tests.vllm.engines import Engine, config_of
from tests.vllm.releases import NEW

pytestmark = pytest.mark.vllm

HEADS = {"block_size": 16, "num_kv_heads": 1, "head_size": 32, "dtype": torch.bfloat16}
new_only = pytest.mark.skipif(not NEW, reason="it came after 0.32")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backends": ["UCX"]}, "option backends .* the options are host"),
        ({"token": "secret"}, "option token "),
        ({"threads": "many"}, "option threads .* integer"),
        ({"store": "nowhere"}, "option store .* write host:port"),
        ({"nixl_backend": "efa"}, "option nixl_backend .* choose from UCX, LIBFABRIC"),
        ({"transport": "pigeon"}, "option transport .* choose from auto"),
        ({"host": "0.0.0.0"}, "set KVTRANSFER_TOKEN.* from option host"),
        ({"weights_id": "llama/1@abc"}, "option weights_id .* after the @"),
        ({"order": "LHBNC"}, "VLLM_KV_CACHE_LAYOUT"),
        (
            {
                "backend": "CPU_ATTN",
                "order": "LBHNC",
                "isa": "amx",
                "tp": 2,
                "store": "127.0.0.1:1",
            },
            "store cannot keep .* amx",
        ),
    ],
    ids=str,
)
def test_refusals_name_the_fix(gqa, options, words):
    with pytest.raises(ConfigError, match=words):
        Engine(gqa, **options)


def test_an_unknown_page_with_gaps_is_refused(gqa, monkeypatch):
    monkeypatch.delitem(pages._BACKENDS, "FlashAttentionBackend")
    with pytest.raises(ConfigError, match="does not know the pages of FlashAttentionBackend"):
        Engine(gqa, order="BHLNC")


def group(manager, spec, **policy):
    """One layer's cache group, as this release of vLLM describes it."""
    if not NEW:
        return specs.KVCacheGroupSpec(["layer"], spec(**policy))
    layer = getattr(managers, f"{manager}Manager").layer_config(spec(), **policy)
    return specs.KVCacheGroup.from_layers({"layer": layer})


def attention(older):
    return partial(getattr(specs, "AttentionSpec" if NEW else older), **HEADS)


@pytest.mark.parametrize(
    ("manager", "spec", "policy", "words"),
    [
        ("RSWA", attention("RSWASpec"), {"rswa_window": 8}, r"\(RSWA.*middle of a sequence"),
        ("CrossAttention", attention("CrossAttentionSpec"), {}, r"\(CrossAtt.*an encoder's output"),
        (
            "FullAttention",
            partial(attention("FullAttentionSpec"), tokens_per_state=Fraction(1, 4)),
            {},
            r"\(FullAttention.*whole number of tokens",
        ),
        (
            "ChunkedLocalAttention",
            attention("ChunkedLocalAttentionSpec"),
            {"attention_chunk_size": 72},
            r"\(ChunkedLocal.*--block-size that divides",
        ),
        (
            "SlidingWindow",
            partial(attention("SlidingWindowSpec"), tokens_per_state=4),
            {"sliding_window": 64},
            r"\(SlidingWindow.*compressed, and also drops",
        ),
    ],
)
def test_a_cache_that_cannot_move_is_refused_with_its_kind_and_why(manager, spec, policy, words):
    with pytest.raises(ConfigError, match=words):
        group_of(group(manager, spec, **policy), "layer", Sharding(), 0)


def test_a_subclass_of_a_known_kind_is_not_guessed():
    known = managers.FullAttentionManager if NEW else specs.FullAttentionSpec
    newer = type("Newer", (known,), {})
    with mock.patch.object(managers, "NewerManager", newer, create=True):
        declared = group("Newer", partial(specs.AttentionSpec if NEW else newer, **HEADS))
    with pytest.raises(ConfigError, match=r"layer \(Newer\): it does not know which blocks"):
        group_of(declared, "layer", Sharding(), 0)


def test_this_release_is_known_and_a_later_one_is_warned_of(gqa, monkeypatch):
    with mock.patch.object(startup, "log") as log:
        check_supported(config_of(gqa))
        assert not log.warning.called
        monkeypatch.setattr(startup, "VERSION", (0, 37))
        check_supported(config_of(gqa))
        assert log.warning.called


def test_a_lease_outlasts_vllms_wait_for_a_requests_media(gqa):
    config = config_of(gqa)
    config.kv_transfer_config.kv_connector_extra_config = {}
    fetches = envs.VLLM_IMAGE_FETCH_TIMEOUT, envs.VLLM_AUDIO_FETCH_TIMEOUT
    assert Settings.of(config).lease_ttl >= 2 * max(fetches)


def test_our_variables_are_among_those_that_vllm_copies_to_ray(gqa):
    """In a process of its own, since importing the connector is what arranges it."""
    program = f"""
from unittest import mock
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.ray.ray_env import get_env_vars_to_copy
connector = KVTransferConfig(
    kv_connector="KVTransferConnector",
    kv_connector_module_path="kvtransfer.integrations.vllm",
    kv_role="kv_both",
)
arguments = EngineArgs({gqa!r}, enforce_eager=True, kv_transfer_config=connector)
import vllm.distributed.kv_transfer.kv_connector.factory, vllm.v1.core.sched.scheduler
assert "KVTRANSFER_TOKEN" not in get_env_vars_to_copy()
with mock.patch("vllm.triton_utils.HAS_TRITON", {NEW}):
    arguments.create_engine_config()
assert {{"KVTRANSFER_TOKEN", "MINE_TOO"}} <= get_env_vars_to_copy()
"""
    given = {"KVTRANSFER_TOKEN": "t", "MINE_TOO": "1"}
    env = environment(**given, VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY="MINE_")
    subprocess.run([sys.executable, "-c", program], env=env, check=True)


@new_only
@pytest.mark.parametrize(
    ("role", "options", "kept"),
    [
        ("kv_consumer", {"transport": "auto"}, True),
        ("kv_consumer", {"transport": "auto", "store": "127.0.0.1:1"}, False),
        ("kv_producer", {"transport": "auto"}, False),
        ("kv_producer", {"transport": "ucx"}, True),
        ("kv_both", {"transport": "zmq"}, True),
    ],
    ids=str,
)
def test_the_extensible_cache_is_kept_or_its_loss_is_said(gqa, role, options, kept):
    config = config_of(gqa, role, **options)
    config.device_config.device_type, cache = "cuda", config.cache_config
    cache.enable_extensible_kv_cache, cache._extensible_kv_cache_resolved = None, False
    with (
        mock.patch("vllm.platforms.current_platform.is_cuda_alike", return_value=True),
        mock.patch("vllm.utils.vmm_driver.imex_channel_available", return_value=True),
        mock.patch.object(startup, "log") as log,
    ):
        config._resolve_extensible_kv_cache()
        startup.warn_of_costs(config, Settings.of(config))
    assert (cache.enable_extensible_kv_cache, log.warning.called) == (kept, not kept)


@pytest.mark.parametrize(
    ("transport", "ports", "block", "outer"),
    [
        ("ucx", [], None, True),
        ("auto", ["mlx5_0:1"], None, True),
        ("auto", [], None, False),
        ("local", ["mlx5_0:1"], None, False),
        ("ucx", [], 256, False),
    ],
)
def test_vllm_is_asked_for_a_block_outer_cache_where_ucx_will_read(
    gqa, monkeypatch, transport, ports, block, outer
):
    monkeypatch.setattr(rdma, "active_ports", lambda: ports)
    config = config_of(gqa, transport=transport)
    config.device_config.device_type, cache = "cuda", config.cache_config
    cache.block_size, cache.user_specified_block_size = block or 128, bool(block)
    cache.kv_cache_layout = None
    layout = resolve_kv_cache_layout(config, [["LBNHC", "BLNHC"]])
    assert layout.name == ("BLNHC" if outer and NEW else "LBNHC")


def test_another_connector_beside_ours_gets_the_layout_that_it_asks_for(gqa):
    config = config_of(gqa, transport="ucx")
    ours, config.device_config.device_type = config.kv_transfer_config, "cuda"
    names = "kv_connector", "kv_connector_module_path", "kv_role", "kv_connector_extra_config"
    children = [{name: getattr(ours, name) for name in names}]
    children.append({"kv_connector": "NixlConnector", "kv_role": "kv_both"})
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"connectors": children},
    )
    try:
        assert get_kv_connector_cache_layout(config) == "LBHNC"
    finally:
        del sys.modules[startup._MULTI]


@pytest.mark.parametrize(
    ("case", "whole", "warns"),
    [
        ("default", NEW, not NEW),
        ("chosen", False, True),
        ("drafter", False, False),
        ("sm100", False, False),
    ],
)
def test_dcp_deals_out_whole_blocks_or_says_how_to(latent, case, whole, warns):
    config = config_of(latent)
    config.cache_config.block_size, parallel = 64, config.parallel_config
    parallel.decode_context_parallel_size = 8
    parallel._allow_auto_resolve_cp_interleave_size = case != "chosen"
    config.speculative_config = mock.Mock() if case == "drafter" else None
    platform = mock.Mock(**{"has_device_capability.return_value": case == "sm100"})
    with mock.patch.multiple(startup, current_platform=platform, log=(log := mock.Mock())):
        get_kv_connector_cache_layout(config)
        startup.warn_of_costs(config, Settings.of(config))
    assert parallel.cp_kv_cache_interleave_size == (64 if whole else 1)
    assert log.warning.called == warns


def test_sleep_mode_is_refused(gqa):
    config = config_of(gqa)
    config.model_config.enable_sleep_mode = True
    with pytest.raises(ConfigError, match="--enable-sleep-mode"):
        check_supported(config)


def test_replayssm_is_refused_only_where_state_is_offered(gqa):
    prefill, decode = config_of(gqa, "kv_producer"), config_of(gqa, "kv_consumer")
    prefill.cache_config.use_replayssm = decode.cache_config.use_replayssm = True
    check_supported(decode)
    with pytest.raises(ConfigError, match="drop --use-replayssm"):
        check_supported(prefill)


def test_ports_follow_from_kv_port_and_options_from_the_environment(gqa, monkeypatch):
    monkeypatch.setenv("KVTRANSFER_HOST", "::1")
    monkeypatch.setenv("KVTRANSFER_TRANSPORT", "zmq")
    config = config_of(gqa)
    config.kv_transfer_config.kv_port = 7100
    config.parallel_config.tensor_parallel_size, config.parallel_config.data_parallel_index = 8, 1
    settings = Settings.of(config)
    addresses = [str(settings.address(config, rank)) for rank in (None, 0, 7)]
    assert addresses == ["[::1]:7117", "[::1]:7118", "[::1]:7132"]
    assert settings.transport == "local"  # The command line wins.


def test_ranks_on_several_nodes_each_name_their_own(gqa, monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.2")
    config = config_of(gqa, host="0.0.0.0", advertise_host="first-node")
    assert Settings.of(config).advertised(config) == "first-node"
    config.parallel_config.nnodes = 2
    assert Settings.of(config).advertised(config) == "127.0.0.2"
    with pytest.raises(ConfigError, match="the ranks span nodes"):
        Settings().advertised(config)


@pytest.mark.parametrize("cached", [True, False])
def test_images_that_vllm_only_numbers_name_no_prompt(gqa, cached):
    config = config_of(gqa)
    config.model_config.multimodal_config = mock.Mock(mm_processor_cache_gb=0)
    config.cache_config.enable_prefix_caching = cached
    image = MultiModalFeatureSpec(None, "image", "renderer0-mm-1-image-0", PlaceholderRange(0, 1))
    request = Request("a", [1, 2], SamplingParams(), None, mm_features=[image])
    assert (PromptBuilder(config, LoraNames({})).build(request) is not None) == cached


def test_a_busy_port_is_named(gqa):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with (
            mock.patch("tests.vllm.engines.free_ports", return_value=port - 1),
            pytest.raises(ConfigError, match=f"cannot listen on 127.0.0.1:{port}"),
        ):
            Engine(gqa)


def test_a_lone_head_is_not_resharded_where_layers_may_differ_in_heads(tmp_path):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "swa_num_key_value_heads": 4}
    model = write_checkpoint("llama", tmp_path, head_dim=32, **heads)
    with Engine(model, tp=4) as prefill, Engine(model, tp=4) as same, Engine(model, tp=2) as other:
        prompt = random_prompt(40)
        routes = [each.decode(prompt, prefill.prefill(prompt))["route"] for each in (same, other)]
    assert routes == ["disaggregated", "recomputed"]
