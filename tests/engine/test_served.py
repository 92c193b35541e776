"""The engine behind real daemons."""

import pytest
from tokenizers import Tokenizer

from kvtransfer.client import Sampling
from tests.checkpoints import reference_logits, write_checkpoint
from tests.cluster import Cluster
from tests.engine.driving import generate

TEXT = "Block-sparse attention has to attend to the chunks that came before this one."


def test_phi3_small_echoes_and_samples_with_chunked_prefill(device, start, tmp_path):
    model = write_checkpoint("phi3small", tmp_path)
    options = ["--device", device, "--dtype", "float32", "--threads", 1, "--num-blocks", 64]
    options += ["--max-num-seqs", 1, "--max-num-batched-tokens", 13]
    fields = {"temperature": 0.2, "top_p": 0.95, "seed": 1, "max_tokens": 12, "ignore_eos": True}
    with Cluster(model, options=options) as cluster:
        answers = [
            cluster.complete(TEXT, echo=True, **fields, **more) for more in ({}, {"logprobs": 0})
        ]
        cluster.wait_until_idle()
    plain, scored = (answer["choices"][0] for answer in answers)
    prompt = Tokenizer.from_file(f"{model}/tokenizer.json").encode(TEXT).ids
    [unchunked] = generate(start(model), [prompt], Sampling(**fields))
    assert plain["token_ids"] == scored["token_ids"] == unchunked
    assert plain["text"].startswith(TEXT)
    assert answers[0]["kv_transfer"]["tokens"] == len(TEXT) - 1
    tokens = prompt + unchunked
    expected = reference_logits(model, tokens).log_softmax(dim=1)[
        range(len(tokens) - 1), tokens[1:]
    ]
    assert scored["logprobs"]["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-4)
