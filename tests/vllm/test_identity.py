"""What an instance's fingerprint covers, and how it follows updates, on vLLM's real scheduler."""

import json
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from kvtransfer.errors import ConfigError
from kvtransfer.integrations.vllm import connector, core
from kvtransfer.integrations.vllm.identity import LoraNames, identify
from kvtransfer.model import weights
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer.model.sampled import sampled_revision
from kvtransfer_services.store.daemon import StoreDaemon, StoreSettings
from tests.checkpoints import SMOLLM2, random_prompt, retrained
from tests.cluster import environment
from tests.release import released
from tests.vllm.engines import Engine, adapter, config_of, counts, saved
from tests.vllm.models import amend
from tests.vllm.releases import NEW
from tests.vllm.test_scheduler import one_rank
from tests.waiting import wait_until

pytestmark = pytest.mark.vllm

PROMPT, LONG = random_prompt(100), random_prompt(300)


@pytest.fixture
def stored(engine, store):
    return lambda **options: engine(store=store, store_timeout=60, **options)


def refusal(prefill, decode):
    """What decode logs of prefill's ticket."""
    with mock.patch("kvtransfer.connector.connector.log") as log:
        assert decode.decode(PROMPT, prefill.prefill(PROMPT))["route"] == "recomputed"
        decode.until(lambda: log.warning.called)
    return str(log.warning.call_args[0][-1])


@pytest.mark.parametrize("config_format", ["auto", "mistral"])
def test_checkpoints_in_mistrals_format_pair_if_their_params_agree(engine, tmp_path, config_format):
    def instance(name, **changes):
        (folder := tmp_path / name).mkdir()
        sizes = {"dim": 256, "n_layers": 2, "n_heads": 8, "n_kv_heads": 4, "head_dim": 32}
        params = sizes | {"hidden_dim": 64, "vocab_size": 512, "norm_eps": 1e-5, "rope_theta": 1e6}
        (folder / "params.json").write_text(json.dumps(params | changes))
        save_file({"output.weight": torch.zeros(2).bfloat16()}, folder / "consolidated.safetensors")
        options = {"skip_tokenizer_init": True, "config_format": config_format}
        return engine(str(folder), arguments=options)

    prefill = instance("prefill")
    assert instance("same").decode(PROMPT, prefill.prefill(PROMPT))["route"] == "disaggregated"
    assert "rope_theta is 1000000.0 at the source" in refusal(
        prefill, instance("other", rope_theta=5.0)
    )


def drafted(config, folder):
    draft = mock.Mock(model=folder, revision=None, quantization=None)
    config.speculative_config = mock.Mock(method="eagle", draft_model_config=draft, subfolder=None)
    return config


def await_later_stamps(folder, config):
    """The kernel's stamps lag the clock. The file that shows it must not count as a change."""
    probe, started = folder / "notes.txt", int(config.instance_id.partition("_")[0])
    wait_until(lambda: probe.touch() or probe.stat().st_ctime_ns > started)


def test_what_changes_the_kv_changes_the_fingerprint(gqa):
    def fingerprint(part="model_config", **changes):
        vars(getattr(config := config_of(gqa), part)).update(changes)
        return identify(config)[0]

    def override(theta):
        return lambda config: config.update({"rope_parameters": {"rope_theta": theta}}) or config

    names = [
        *(Checkpoint.open(gqa).fingerprint, fingerprint(), fingerprint(quantization="fp8")),
        *(fingerprint(hf_overrides=each) for each in ({"rope_theta": 1}, *map(override, (1, 2)))),
        *(fingerprint("load_config", load_format=each) for each in ("dummy", "sharded_state")),
        fingerprint(model_impl="transformers"),
        *(fingerprint(model_weights=f"s3://bucket/{each}") for each in "ab"),
        fingerprint("load_config", model_loader_extra_config={"pattern": "other-{rank}"}),
    ]
    assert len(set(names)) == len(names)
    faster = {"load_format": "runai_streamer", "model_loader_extra_config": {"concurrency": 9}}
    assert fingerprint("load_config", **faster) == fingerprint()


def test_another_rope_from_hf_config_path_does_not_pair(gqa, tmp_path):
    rope = json.loads(Path(shutil.copy(f"{gqa}/config.json", tmp_path)).read_text())
    path = {"hf_config_path": str(tmp_path)}
    assert identify(config_of(gqa, arguments=path))[0] == identify(config_of(gqa))[0]
    other = shutil.copytree(gqa, tmp_path / "other")
    amend(other, rope_parameters=rope["rope_parameters"] | {"rope_theta": 5.0})
    with Engine(gqa, arguments={"hf_config_path": str(other)}) as prefill, Engine(gqa) as decode:
        assert "rope_theta is 5.0 at the source and 10000.0 at" in refusal(prefill, decode)


def test_a_drafter_counts_by_its_weights_and_a_refusal_names_it(gqa, tmp_path):
    drafters = [retrained(gqa, tmp_path / str(row), [row]) for row in range(2)]
    configs = [drafted(config_of(gqa), each) for each in drafters]
    for config in configs:
        config.instance_id = str(time.time_ns())
    first, second = map(identify, configs)
    assert first[0] != second[0]
    with Engine(gqa) as prefill, mock.patch.object(connector, "identify", lambda *_: first):
        with Engine(gqa) as decode:
            said = refusal(prefill, decode)
        assert "the drafter differs: drafter is not set at the source and eagle@local-" in said


def test_a_drafter_without_kv_pairs_with_none(gqa):
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    config = config_of(gqa, arguments={"speculative_config": ngram})
    assert identify(config)[0] == identify(config_of(gqa))[0]


def test_files_that_changed_since_vllm_started_are_refused_unless_named(gqa, tmp_path, monkeypatch):
    config = config_of(folder := str(shutil.copytree(gqa, tmp_path / "model")))
    await_later_stamps(Path(folder), config)
    retrained(folder, folder)
    with pytest.raises(ConfigError, match=r"model\.safetensors changed while"):
        identify(config)
    monkeypatch.setattr(weights, "_hash_files", None)
    with Engine(folder, weights_id="v1") as prefill, Engine(gqa, weights_id="v1") as decode:
        assert decode.decode(PROMPT, prefill.prefill(PROMPT))["route"] == "disaggregated"


@pytest.mark.parametrize("change", ["the folder is swapped", "the config is edited"])
def test_a_change_during_the_start_that_leaves_the_weights_stamps(gqa, tmp_path, change):
    folder, other = (shutil.copytree(gqa, tmp_path / name) for name in ("model", "other"))
    config, named = config_of(str(folder)), "v1" if "config" in change else None
    await_later_stamps(folder, config)
    identify(config, named)
    if named:
        amend(folder, rms_norm_eps=0.5)
    else:
        folder.rename(tmp_path / "old")
        other.rename(folder)
    with pytest.raises(ConfigError, match="changed while the model was being loaded"):
        identify(config, named)


def test_ranks_that_read_other_weights_are_refused(gqa):
    models = iter(identify(config_of(gqa), name) for name in "ab")
    with (
        mock.patch.object(connector, "identify", lambda *_: next(models)),
        pytest.raises(ConfigError, match="on rank 1 is not the one on rank 0: the weights differ"),
    ):
        Engine(gqa, tp=2)


@pytest.mark.parametrize(
    "method",
    ["reload_weights", "load_model", "receive_weights", "update_named_param", print],
    ids=str,
)
def test_calls_that_may_write_weights_are_updates(method):
    assert core.is_update(method)


@pytest.mark.parametrize(
    "method",
    ["init_weight_transfer_engine", "get_model_inspection", "update_max_model_len", "sleep"],
)
def test_other_calls_are_not(method):
    assert not core.is_update(method)


def test_each_update_leaves_all_older_kv_behind(stored):
    """The engines check every token of KV that they use against their weights."""
    prefill, decode = stored(tp=2), stored()
    for version in range(1, 4):
        saved(prefill, LONG)
        assert decode.decode(LONG)["transport"] == "store"
        older = prefill.prefill(PROMPT)
        for each in (prefill, decode):
            each.update(version, f"step {version}")
        assert decode.decode(PROMPT, older)["route"] == "recomputed"
        assert decode.decode(PROMPT[:50] * 2, prefill.prefill(PROMPT[:50] * 2))["tokens"] == 51


def test_weights_without_a_name_equal_no_others(stored):
    prefill, decode = stored(), stored()
    for each in (prefill, decode):
        each.update(1)
    assert "ticket" not in prefill.prefill(LONG)
    assert decode.decode(LONG)["tokens"] == 0
    for each in (prefill, decode):
        each.drain()
        assert not counts(each, "offers")


def test_weights_without_a_name_leave_their_kv_behind_at_each_update(engine):
    worker = engine()
    for version in range(1, 4):
        worker.update(version)
        worker.finish(name := worker.add(PROMPT, max_tokens=1))
        assert worker.computed[name] == len(PROMPT)


def test_after_a_reset_only_a_real_version_brings_the_store_back(stored):
    saved(stored(weights_id="v1"), LONG)
    worker = stored(weights_id="v1")
    for version, tokens in (("default", 0), ("v1", 256)):
        assert worker.scheduler.reset_prefix_cache(reset_connector=True)
        worker.core.set_weight_version(version)
        assert worker.decode(LONG)["tokens"] == tokens
        worker.drain()


def test_an_update_of_the_caches_scales_stops_its_transfers(engine):
    prefill, decode = engine(dtype="fp8"), engine(dtype="fp8")
    for each in (prefill, decode):
        each.update(1, "same scales")
    assert decode.decode(PROMPT, prefill.prefill(PROMPT))["route"] == "disaggregated"
    for module in prefill.ranks[0].modules.values():
        module._k_scale_float = module._k_scale.mul_(2).item()
    for each in (prefill, decode):
        each.update(2, "other scales")
    assert decode.decode(PROMPT, prefill.prefill(PROMPT))["route"] == "recomputed"


def test_the_last_name_is_not_taken_for_new_weights_unless_it_is_repeated(engine):
    prefill, decode = engine(), engine()
    for each in (prefill, decode):
        each.update(1, "same")
    prefill.update(1, "same")
    assert "ticket" not in prefill.prefill(PROMPT)
    prefill.core.set_weight_version("same")
    assert decode.decode(PROMPT, prefill.prefill(PROMPT))["route"] == "disaggregated"


def test_a_request_that_spans_an_update_shares_none_of_its_kv(stored):
    worker = stored()
    name = worker.add(LONG, {"do_remote_decode": True}, max_tokens=20)
    worker.until(lambda: worker.computed[name])
    assert worker.computed[name] < len(LONG)
    worker.update(1, "new")
    assert "ticket" not in worker.finish(name)
    worker.drain()
    assert not counts(worker, "offers")
    again = worker.add(LONG, max_tokens=1)
    worker.finish(again)
    assert worker.computed[again] == len(LONG)


def test_a_pull_that_spans_an_update_is_not_passed_on(engine):
    prefill, decode, go = engine(), engine(), threading.Event()
    with one_rank(0, go.wait) as reached:
        name = decode.add(PROMPT, prefill.prefill(PROMPT))
        decode.until(reached.is_set)
        decode.update(1, "new")
        decode.decode([1, 2, 3])
        go.set()
        assert decode.finish(name)["kv_transfer"]["route"] == "recomputed"
    decode.decode(PROMPT)


def test_a_pool_that_vllm_lends_out_is_offered_again(engine):
    prefill, decode = engine(tp=2), engine()
    decode.decode(PROMPT, prefill.prefill(PROMPT))
    prefill.drain()
    for each in (*prefill.ranks, *decode.ranks):
        each.connector.unregister_kv_caches()
        each.connector.restore_kv_caches()
    for each in (prefill, decode):
        each.update(1, "new")
    # The scheduler hears of the ranks' new endpoints with its first step.
    for prompt, route in ((PROMPT, "recomputed"), (PROMPT[::-1], "disaggregated")):
        assert decode.decode(prompt, prefill.prefill(prompt))["route"] == route


def test_converted_blocks_are_neither_offered_nor_stored_but_others_are(engine, stored):
    prefill, middle = engine(dtype="fp8"), stored()
    assert middle.decode(PROMPT, prefill.prefill(PROMPT))["tokens"] == 99
    assert "ticket" not in middle.prefill(PROMPT + LONG[:200])
    middle.drain()
    assert not counts(middle, "offers")
    for seed in range(7):  # They reuse every block.
        saved(middle, random_prompt(300, seed))
    saved(middle, PROMPT + LONG[:200])


def test_a_request_that_queues_while_its_adapter_is_reloaded_takes_no_older_kv(stored, tmp_path):
    writer, reader = stored(), stored()
    saved(writer, LONG, **(older := adapter(tmp_path, b"older", 1)))
    name = reader.add(LONG, **older)
    reader.core.add_lora(adapter(tmp_path, b"newer", 1)["lora_request"])
    assert reader.finish(name)["kv_transfer"]["tokens"] == 0


def test_a_reload_that_fails_does_not_lend_its_name_to_the_older_weights(engine, tmp_path):
    worker = engine()
    worker.core.add_lora(adapter(tmp_path, b"older", 1)["lora_request"])
    worker.core.model_executor.add_lora.side_effect = ValueError("its rank is too high")
    with pytest.raises(ValueError, match="too high"):
        worker.core.add_lora((newer := adapter(tmp_path, b"newer", 1))["lora_request"])
    assert "ticket" not in worker.prefill(PROMPT, **newer)


def test_an_adapter_that_cannot_be_read_has_its_id_only_until_it_is_reloaded():
    lora = LoRARequest("sql", 1, "/only/where/the/ranks/are")
    assert LoraNames({}).name(lora) is None
    adapters = LoraNames({"sql": "v3"})
    assert (adapters.on_load(lora), adapters.name(lora)) == (False, "sql@v3")
    assert (adapters.on_load(lora), adapters.name(lora)) == (True, None)


def test_an_adapter_that_is_loaded_anew_is_stored_under_its_new_contents(stored, tmp_path):
    writer, reader = stored(), stored()
    saved(writer, LONG, **adapter(tmp_path, bytes(9999), 1))
    again = adapter(tmp_path, b"\1" + bytes(9998), 1)
    writer.core.model_executor.list_loras.return_value = {1}
    writer.core.add_lora(LoRARequest("sql", 1, str(tmp_path), load_inplace=True))
    saved(writer, LONG, **again)
    assert reader.decode(LONG, **again)["tokens"] == 256


# The release's own connector, engine and store. It prints the fingerprint that it gives SmolLM2.
RELEASE = """
import sys
from vllm.lora.request import LoRARequest
from kvtransfer.integrations.vllm.identity import fingerprint_of
from kvtransfer_services.store.daemon import StoreDaemon, StoreSettings
from tests.checkpoints import SMOLLM2, random_prompt
from tests.vllm.engines import Engine, config_of
from tests.vllm.test_scheduler import saved
model, adapter, disk = sys.argv[1:]
with StoreDaemon(StoreSettings(port=0, memory="16MiB", disk=disk)) as store:
    with Engine(model, store=store.address, store_timeout=60) as engine:
        saved(engine, random_prompt(300), lora_request=LoRARequest("sql", 1, adapter))
config = config_of(SMOLLM2)
config.model_config.model = SMOLLM2
print(fingerprint_of(config))
"""


@pytest.mark.skipif(NEW, reason="the release does not run on it")
def test_what_the_release_stored_is_found_once_vouched_for(gqa, tmp_path, opened):
    lora, disk = adapter(folder := tmp_path / "sql", b"first", 1), str(tmp_path / "disk")
    command = [sys.executable, "-c", RELEASE, gqa, folder, disk]
    printed = subprocess.check_output(command, env=environment(**released()), text=True)
    config = config_of(SMOLLM2)
    config.model_config.model = SMOLLM2  # Offline, vLLM puts the folder in the name's place.
    assert identify(config)[0] in printed.split()

    store = opened(StoreDaemon(StoreSettings(port=0, memory="16MiB", disk=disk))).address
    ids = {"weights_id": sampled_revision(Path(gqa))}
    for more, tokens in [({}, 0), ({"adapter_ids": {"sql": sampled_revision(folder)}}, 256)]:
        with Engine(gqa, store=store, store_timeout=60, **ids | more) as reader:
            assert reader.decode(LONG, **lora)["tokens"] == tokens
