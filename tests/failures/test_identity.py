"""Weights that differ in a few rows, which no sample of them would show."""

import shutil

import pytest

from kvtransfer.errors import ConfigError
from kvtransfer.model import weights
from kvtransfer_services.engine.models import weights as loader
from tests.checkpoints import random_prompt, reference_tokens, retrained
from tests.store.stores import store
from tests.vllm.models import amend
from tests.waiting import wait_until

PROMPT = [token % 12 for token in random_prompt(300)]  # Mostly tokens whose rows are retrained.


def test_a_worker_that_restarts_with_retrained_rows_misses_the_store(
    start, llama, tmp_path, opened
):
    folder = str(shutil.copytree(llama, tmp_path / "model"))
    options = {"model": folder, "store": opened(store(memory="16MiB")).address, "num_blocks": 64}
    first = start("decode", **options)
    old = first.decode(PROMPT).tokens
    wait_until(lambda: first.info.store["saved_tokens"])
    assert start("decode", **options).decode(PROMPT).handoff.tokens == 256

    retrained(folder, folder)
    answer = start("decode", **options).decode(PROMPT)
    assert answer.handoff.tokens == 0
    assert answer.tokens == reference_tokens(folder, PROMPT, 8) != old


@pytest.mark.parametrize("differs", ["a row", "a field"])
def test_folders_that_differ_do_not_pair_and_the_log_says_how(
    start, llama, tmp_path, caplog, differs
):
    if differs == "a row":
        other, words = retrained(llama, tmp_path, rows=[3]), "the weights differ"
    else:
        other = amend(shutil.copytree(llama, tmp_path / "other"), rms_norm_eps=0.5)
        words = "rms_norm_eps is 1e-06 at the source and 0.5 at the destination"
    prefill, decode = start("prefill"), start("decode", model=other)
    answer = decode.decode(PROMPT[:100], prefill.prefill(PROMPT[:100]))
    assert answer.tokens == reference_tokens(other, PROMPT[:100], 8)
    assert (answer.handoff.route, decode.info.pull_failures) == (
        "recomputed",
        {"model_mismatch": 1},
    )
    assert words in caplog.text


def test_workers_with_one_weights_id_pair_and_hash_nothing(start, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_hash_files", None)
    copies = (str(shutil.copytree(llama, tmp_path / name)) for name in "ab")
    prefill, decode = (start(r, model=next(copies), weights_id="7") for r in ("prefill", "decode"))
    assert decode.info.layout.model.endswith("@7")
    assert decode.decode(PROMPT[:100], prefill.prefill(PROMPT[:100])).handoff.tokens == 99


def test_weights_that_change_between_the_hash_and_the_load_are_refused(
    start, llama, tmp_path, monkeypatch
):
    folder, load = str(shutil.copytree(llama, tmp_path / "model")), loader.load
    monkeypatch.setattr(loader, "load", lambda *given: retrained(folder, folder) and load(*given))
    with pytest.raises(ConfigError, match="changed while the model was being loaded"):
        start("decode", model=folder)
