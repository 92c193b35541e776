"""Add disaggregation to a plain transformers loop: a worker prefills, and we decode.

kvtransfer prefill --model HuggingFaceTB/SmolLM2-135M-Instruct --port 7100 &
python examples/transformers_decode.py HuggingFaceTB/SmolLM2-135M-Instruct 127.0.0.1:7100 \\
    "Once upon a time"
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from kvtransfer import Connector, KVLayout, PagedCache, WorkerClient


@torch.inference_mode()
def main(name: str, prefill_address: str, text: str, new_tokens: int = 20) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = tokenizer.encode(text)

    # transformers keeps [1, heads, tokens, channels] for each K and V. That is one block, in HND.
    layout = KVLayout.from_model(name, dtype=model.dtype, block_size=len(tokens), order="hnd")
    tensors = [torch.empty(1, len(p.heads), len(tokens), p.channels) for p in layout.planes]

    # We compute the last token ourselves, since sampling needs its logits.
    known = len(tokens) - 1
    with (
        Connector(PagedCache(layout, tensors)) as connector,
        WorkerClient(prefill_address) as worker,
        worker.prefill(tokens) as prefill,
    ):
        print(connector.pull(prefill.ticket, tokens, [0], stop=known).result(), file=sys.stderr)

    cache = DynamicCache(config=model.config)
    for layer, (k, v) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(k[:, :, :known], v[:, :, :known], layer)
    for _ in range(new_tokens):
        logits = model(torch.tensor([tokens[-1:]]), past_key_values=cache).logits
        tokens.append(int(logits[0, -1].argmax()))
    print(tokenizer.decode(tokens[-new_tokens:]))


if __name__ == "__main__":
    main(*sys.argv[1:4])
