"""How much of a transfer hides behind prefill.

The same workers serve each prompt in one of two ways: decode gets the ticket once prefill is done,
or at once. What is compared is the wait from prefill's end to the first token.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

from kvtransfer import Handoff, Sampling, WorkerClient
from kvtransfer.errors import TransferError


@dataclass(frozen=True)
class Overlap:
    tokens: int
    bytes: int
    transfer_ms: float
    """When nothing overlaps it."""
    serial_wait_ms: float
    overlapped_wait_ms: float
    serial_first_token_ms: float
    overlapped_first_token_ms: float
    hidden: float


def measure(prefill: WorkerClient, decode: WorkerClient, tokens: int, repeats: int) -> Overlap:
    def serve(overlapped: bool) -> tuple[Handoff, float, float]:
        prompt, began = random.choices(range(100), k=tokens), time.monotonic()
        with prefill.prefill(prompt) as offered, ThreadPoolExecutor(1) as thread:
            computed = thread.submit(lambda: (offered.wait(), time.monotonic())[1])
            if not overlapped:
                computed.result()
            [step] = decode.decode(prompt, Sampling(max_tokens=1), offered.ticket)
            answered = time.monotonic()
        if step.handoff is None or step.handoff.route != "disaggregated":
            raise TransferError("the pull failed, so there is no transfer to time")
        return step.handoff, answered - computed.result(), answered - began

    moved, runs = serve(overlapped=True)[0], []
    for _ in range(repeats):
        alone, *serial = serve(overlapped=False)
        runs.append((alone.seconds, *serial, *serve(overlapped=True)[1:]))
    transfer, wait, first, hidden_wait, hidden_first = (
        median(column) * 1e3 for column in zip(*runs, strict=True)
    )
    figures = transfer, wait, hidden_wait, first, hidden_first, (wait - hidden_wait) / transfer
    return Overlap(tokens, moved.bytes, *figures)
