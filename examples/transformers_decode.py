"""Add disaggregation to a plain transformers loop: a worker prefills, and we decode.

kvtransfer prefill --model HuggingFaceTB/SmolLM2-135M-Instruct --port 7100 &
python examples/transformers_decode.py HuggingFaceTB/SmolLM2-135M-Instruct 127.0.0.1:7100 \\
    "Once upon a time"
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from kvtransfer import Connector, PagedCache, WorkerClient


@torch.inference_mode()
def main(name: str, prefill_address: str, text: str, new_tokens: int = 20) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = tokenizer.encode(text)

    # transformers keeps [1, heads, tokens, channels] for each K and V. That is a pool of one block.
    config = model.config
    channels = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    shape = 1, config.num_key_value_heads, len(tokens), channels
    layers = [{part: torch.empty(shape) for part in "kv"} for _ in range(config.num_hidden_layers)]
    pool = PagedCache.from_views(name, layers, axes="block head slot channel")

    # We compute the last token ourselves, since sampling needs its logits.
    known = len(tokens) - 1
    with (
        Connector(pool) as connector,
        WorkerClient(prefill_address) as worker,
        worker.prefill(tokens) as prefill,
    ):
        print(connector.pull(prefill.ticket, tokens, [0], stop=known).result(), file=sys.stderr)

    cache = DynamicCache(config=config)
    for number, layer in enumerate(layers):
        cache.update(layer["k"][:, :, :known], layer["v"][:, :, :known], number)
    for _ in range(new_tokens):
        logits = model(torch.tensor([tokens[-1:]]), past_key_values=cache).logits
        tokens.append(int(logits[0, -1].argmax()))
    print(tokenizer.decode(tokens[-new_tokens:]))


if __name__ == "__main__":
    main(*sys.argv[1:4])
