"""What a request waits for of its transfer: from prefill's last KV write to decode's receipt.

Prefill is a process of its own, and prints when each prompt's last layer was written. The
monotonic clock is the same in every process of a host.
"""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import torch

from kvtransfer import Handoff, Offer, Pull, Sampling, WorkerClient
from kvtransfer.errors import PeerUnavailableError, TransferError
from kvtransfer_services.bench.engine import Figures, hardware, new_prompt, prepared
from kvtransfer_services.engine.settings import EngineSettings
from kvtransfer_services.worker.settings import WorkerSettings
from kvtransfer_services.worker.worker import Worker

_WARM_UPS = 2


def handoff(settings: EngineSettings, tokens: int, repeats: int) -> Figures:
    runs, confirmed = [], list[float]()
    with (
        prepared(settings, tokens) as settings,
        _prefill_process(settings) as read_line,
        Worker(WorkerSettings(role="decode", port=0, **asdict(settings))) as worker,
        WorkerClient(read_line()) as prefill,
        WorkerClient(worker.address) as decode,
    ):
        _time_pulls(worker, confirmed)
        for _ in range(_WARM_UPS + repeats):
            prompt, began = new_prompt(worker.engine, tokens), time.monotonic()
            with prefill.prefill(prompt) as offered:
                [step] = decode.decode(prompt, Sampling(max_tokens=1), offered.ticket)
                first_token = time.monotonic() - began
            if not (moved := step.handoff) or moved.route != "disaggregated":
                raise TransferError("the pull failed, so there is no hand-off to time")
            runs.append((confirmed[-1] - float(read_line()), first_token))
    exposed, first_token = map(median, zip(*runs[_WARM_UPS:], strict=True))
    return {
        "hardware": hardware(worker.engine.cache.device),
        "tokens": tokens,
        "bytes": moved.bytes if moved else 0,
        "handoff_ms": exposed * 1e3,
        "first_token_ms": first_token * 1e3,
        "share": exposed / first_token,
    }


def _time_pulls(worker: Worker, times: list[float]) -> None:
    start = worker.connector.pull

    def pull(*arguments: Any, **options: Any) -> Pull:
        started = start(*arguments, **options)
        started.add_done_callback(lambda _: times.append(time.monotonic()))
        return started

    vars(worker.connector)["pull"] = pull


@contextmanager
def _prefill_process(settings: EngineSettings) -> Iterator[Callable[[], str]]:
    command = [sys.executable, "-m", __name__, json.dumps(asdict(settings))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def read_line() -> str:
            if not (line := process.stdout and process.stdout.readline()):
                raise PeerUnavailableError("the benchmark's prefill process has ended")
            return line.decode().strip()

        try:
            yield read_line
        finally:
            process.kill()


def _serve(settings: str) -> None:
    with Worker(WorkerSettings(role="prefill", port=0, **json.loads(settings))) as worker:
        advance, device = Offer.advance, worker.engine.cache.device

        def timed(offer: Offer, tokens: int, *, layers: int | None = None) -> None:
            # The watermark can be published only after this, so the hand-off is never understated.
            if layers == worker.engine.layers and tokens == offer.ticket.tokens:
                if device.type == "cuda":
                    torch.cuda.current_stream(device).synchronize()
                print(time.monotonic(), flush=True)
            advance(offer, tokens, layers=layers)

        Offer.advance = timed  # type: ignore[method-assign, assignment]
        print(worker.address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _serve(sys.argv[1])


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


def overlap(prefill: WorkerClient, decode: WorkerClient, tokens: int, repeats: int) -> Overlap:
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
