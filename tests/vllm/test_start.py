"""What is refused at start-up, and in which words."""

import socket
from unittest import mock

import pytest
import torch
from vllm import SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.request import Request

from kvtransfer.errors import ConfigError
from kvtransfer.integrations.vllm import pages
from kvtransfer.integrations.vllm.groups import group_of
from kvtransfer.integrations.vllm.identity import Prompts, fingerprint_of
from kvtransfer.integrations.vllm.settings import Settings, check_supported
from kvtransfer.layout import Checkpoint, Sharding
from tests.checkpoints import random_prompt, write_checkpoint
from tests.vllm.engines import Engine, config_of

pytestmark = pytest.mark.vllm

HEADS = {"block_size": 16, "num_kv_heads": 1, "head_size": 32, "dtype": torch.bfloat16}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backends": ["UCX"]}, "option backends .* the options are host"),
        ({"token": "secret"}, "option token "),
        ({"threads": "many"}, "option threads .* integer"),
        ({"store": "nowhere"}, "write host:port"),
        ({"transport": "pigeon"}, "choose from auto"),
        ({"host": "0.0.0.0"}, "set KVTRANSFER_TOKEN"),
        ({"order": "LHBNC"}, "VLLM_KV_CACHE_LAYOUT"),
        (
            {"backend": "CPU_ATTN", "order": "LBHNC", "isa": "amx", "store": "127.0.0.1:1"},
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


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (specs.MambaSpec(16, ((4, 4),), (torch.float32,)), "no recurrent"),
        (specs.MLAAttentionSpec(tokens_per_state=4, **HEADS), "compressed"),
        (specs.RSWASpec(rswa_window=8, **HEADS), "RSWASpec"),
        (specs.ChunkedLocalAttentionSpec(attention_chunk_size=64, **HEADS), "--disable-hybrid"),
    ],
)
def test_caches_without_one_lasting_row_for_each_token_are_refused(spec, words):
    with pytest.raises(ConfigError, match=words):
        group_of(specs.KVCacheGroupSpec(["layer"], spec), Sharding(), 0)


def test_sleep_mode_is_refused(gqa):
    config = config_of(gqa)
    config.model_config.enable_sleep_mode = True
    with pytest.raises(ConfigError, match="--enable-sleep-mode"):
        check_supported(config)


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
    assert (Prompts(config).of(request) is not None) == cached


def test_a_busy_port_is_named(gqa):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with (
            mock.patch("tests.vllm.engines.free_ports", return_value=port - 1),
            pytest.raises(ConfigError, match=f"cannot listen on 127.0.0.1:{port}"),
        ):
            Engine(gqa)


def test_what_changes_the_kv_changes_the_fingerprint(gqa):
    names = {Checkpoint.open(gqa).fingerprint, fingerprint_of(config_of(gqa))}
    for name, value in [("hf_overrides", {"rope_theta": 1}), ("quantization", "fp8")]:
        config = config_of(gqa)
        setattr(config.model_config, name, value)
        names.add(fingerprint_of(config))
    assert len(names) == 4


def test_a_lone_head_is_not_resharded_where_layers_may_differ_in_heads(tmp_path):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "swa_num_key_value_heads": 4}
    model = write_checkpoint("llama", tmp_path, head_dim=32, **heads)
    with Engine(model, tp=4) as prefill, Engine(model, tp=4) as same, Engine(model, tp=2) as other:
        prompt = random_prompt(40)
        routes = [each.decode(prompt, prefill.prefill(prompt))["route"] for each in (same, other)]
    assert routes == ["disaggregated", "recomputed"]
