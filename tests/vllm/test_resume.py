"""Windowed and recurrent models resume from the store, on real servers that differ in TP."""

import pytest

from tests.checkpoints import reference_tokens
from tests.vllm import answers
from tests.vllm.instances import Instance, started, tokens_of
from tests.vllm.models import write_hybrid, write_recurrent

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

LENGTHS = 257, 530, 600
TWO_RANKS = "--tensor-parallel-size", 2


def both(model, store, *options):
    named = {"store": store, "store_timeout": 60}
    shapes = (*TWO_RANKS, "--max-num-batched-tokens", 400), ("--block-size", 32)
    return started(*(Instance(model, "kv_both", *options, *each, **named) for each in shapes))


def test_a_windowed_model_answers_as_transformers_does(tmp_path, store):
    model = write_hybrid(tmp_path)
    with both(model, store, "--dtype", "float32") as (writer, reader):
        for turn, reply in zip(*answers.check_resumes(writer, reader, LENGTHS), strict=True):
            assert tokens_of(reply) == reference_tokens(model, turn, 32)


def test_a_recurrent_model_answers_as_a_cold_instance_does(tmp_path, store):
    with both(write_recurrent("qwen3_next", tmp_path), store, "--dtype", "bfloat16") as pair:
        answers.check_resumes(*pair, LENGTHS)
