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

from kvtransfer.errors import ConfigError
from kvtransfer.integrations.vllm import connector, rank, updates
from kvtransfer.integrations.vllm.identity import identify
from kvtransfer.layout import Checkpoint
from kvtransfer.model import weights
from kvtransfer.model.sampled import sampled_revision
from kvtransfer_services.store.daemon import StoreDaemon, StoreSettings
from tests.checkpoints import SMOLLM2, random_prompt, retrained
from tests.cluster import environment
from tests.release import released
from tests.vllm.engines import Engine, adapter, config_of, counts, saved
from tests.vllm.models import amend
from tests.vllm.releases import NEW
from tests.vllm.test_scheduler import one_rank

pytestmark = pytest.mark.vllm

PROMPT, LONG = random_prompt(100), random_prompt(300)


@pytest.fixture
def stored(engine, store):
    return lambda **options: engine(store=store, store_timeout=60, **options)


def refusal(prefill, decode):
    """What decode logs of prefill's ticket."""
    with mock.patch.object(rank, "log") as log:
        assert decode.decode(PROMPT, prefill.prefill(PROMPT))["route"] == "recomputed"
        decode.until(lambda: log.warning.called)
    return str(log.warning.call_args[0][-1])


def drafted(config, folder):
    draft = mock.Mock(model=folder, revision=None, quantization=None)
    config.speculative_config = mock.Mock(method="eagle", draft_model_config=draft, subfolder=None)
    return config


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
        fingerprint("load_config", model_loader_extra_config={"pattern": "other-{rank}"}),
    ]
    assert len(set(names)) == len(names)
    faster = {"load_format": "runai_streamer", "model_loader_extra_config": {"concurrency": 9}}
    assert fingerprint("load_config", **faster) == fingerprint()


def test_another_rope_from_hf_config_path_does_not_pair(gqa, tmp_path):
    rope = json.loads(Path(shutil.copy(f"{gqa}/config.json", tmp_path)).read_text())
    path = {"hf_config_path": str(tmp_path)}
    assert identify(config_of(gqa, arguments=path))[0] == identify(config_of(gqa))[0]
    amend(tmp_path, rope_parameters=rope["rope_parameters"] | {"rope_theta": 5.0})
    with Engine(gqa, arguments=path) as prefill, Engine(gqa) as decode:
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
    retrained(folder, folder)
    with pytest.raises(ConfigError, match=r"model\.safetensors changed while"):
        identify(config)
    monkeypatch.setattr(weights, "_hash_files", None)
    with Engine(folder, weights_id="v1") as prefill, Engine(gqa, weights_id="v1") as decode:
        assert decode.decode(PROMPT, prefill.prefill(PROMPT))["route"] == "disaggregated"


def test_ranks_that_read_other_weights_are_refused(gqa):
    models = iter(identify(config_of(gqa), name) for name in "ab")
    with (
        mock.patch.object(connector, "identify", lambda *_: next(models)),
        pytest.raises(ConfigError, match="on rank 1 is not the one on rank 0: the weights differ"),
    ):
        Engine(gqa, tp=2)


@pytest.mark.parametrize("method", ["reload_weights", "update_weights_from_ipc", print], ids=str)
def test_calls_that_may_write_weights_are_updates(method):
    assert updates.is_update(method)


@pytest.mark.parametrize("method", ["init_weight_transfer_engine", "get_model_inspection", "sleep"])
def test_other_calls_are_not(method):
    assert not updates.is_update(method)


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
    worker.step()  # Its first chunk.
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
    assert decode.decode(PROMPT, prefill.prefill(PROMPT))["route"] == "disaggregated"


def test_converted_blocks_are_neither_offered_nor_stored_but_others_are(engine, stored):
    prefill, middle = engine(dtype="fp8"), stored()
    assert middle.decode(PROMPT, prefill.prefill(PROMPT))["tokens"] == 99
    assert "ticket" not in middle.prefill(PROMPT + LONG[:200])
    middle.drain()
    assert not counts(middle, "offers")
    for seed in range(7):  # They reuse every block.
        saved(middle, random_prompt(300, seed))
    saved(middle, PROMPT + LONG[:200])


def test_an_adapter_that_is_loaded_anew_is_stored_under_its_new_contents(stored, tmp_path):
    writer, reader = stored(), stored()
    saved(writer, LONG, **adapter(tmp_path, bytes(9999), 1))
    again = adapter(tmp_path, b"\1" + bytes(9998), 1)
    writer.core.add_lora(again["lora_request"])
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
print(fingerprint_of(config_of(SMOLLM2)))
"""


@pytest.mark.skipif(NEW, reason="the release does not run on it")
def test_what_the_release_stored_is_found_once_vouched_for(gqa, tmp_path, opened):
    lora, disk = adapter(folder := tmp_path / "sql", b"first", 1), str(tmp_path / "disk")
    command = [sys.executable, "-c", RELEASE, gqa, folder, disk]
    printed = subprocess.check_output(command, env=environment(**released()), text=True)
    assert identify(config_of(SMOLLM2))[0] in printed.split()

    store = opened(StoreDaemon(StoreSettings(port=0, memory="16MiB", disk=disk))).address
    ids = {"weights_id": sampled_revision(Path(gqa))}
    for more, tokens in [({}, 0), ({"adapter_ids": {"sql": sampled_revision(folder)}}, 256)]:
        with Engine(gqa, store=store, store_timeout=60, **ids | more) as reader:
            assert reader.decode(LONG, **lora)["tokens"] == tokens
