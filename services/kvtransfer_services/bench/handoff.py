"""Measures how long a request waits for its transfer, between real prefill and decode workers."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from kvtransfer import Handoff, Offer, Pull, Sampling, Ticket, WorkerClient
from kvtransfer.errors import TransferError
from kvtransfer_services.bench.engine import Figures, hardware, new_prompt, prepared
from kvtransfer_services.bench.harness import ChildObject, medians
from kvtransfer_services.engine.settings import EngineSettings
from kvtransfer_services.worker.settings import WorkerSettings
from kvtransfer_services.worker.worker import Worker


def _first_token(decode: WorkerClient, prompt: list[int], ticket: Ticket) -> Handoff:
    [step] = decode.decode(prompt, Sampling(max_tokens=1), ticket)
    if step.handoff is None or step.handoff.route != "disaggregated":
        raise TransferError("the pull failed, so there is no transfer to time")
    return step.handoff


class TimedPrefill:
    """A prefill worker in the child process, which notes when it wrote a prompt's last layer."""

    def __init__(self, settings: dict[str, Any]) -> None:
        worker = Worker(WorkerSettings(role="prefill", port=0, **settings))
        advance, device, times = Offer.advance, worker.engine.cache.device, list[float]()

        def noted(offer: Offer, tokens: int, *, layers: int | None = None) -> None:
            # The watermark can be published only after this, so the hand-off is never understated.
            if layers == worker.engine.layers and tokens == offer.ticket.tokens:
                if device.type == "cuda":
                    torch.cuda.current_stream(device).synchronize()
                times.append(time.monotonic())
            advance(offer, tokens, layers=layers)

        Offer.advance = noted  # type: ignore[method-assign, assignment]
        self.address, self.last_write = lambda: worker.address, times.pop


def handoff(settings: EngineSettings, tokens: int, repeats: int) -> Figures:
    """Time the hand-off, from prefill's last KV write to decode's receipt.

    The two events happen in different processes, which share the host's monotonic clock.
    """

    def noted_pull(*arguments: Any, **options: Any) -> Pull:
        pull = start_pull(*arguments, **options)
        pull.add_done_callback(lambda _: confirmed.append(time.monotonic()))
        return pull

    def serve() -> tuple[float, float, int]:
        prompt, began = new_prompt(worker.engine, tokens), time.monotonic()
        with prefill.prefill(prompt) as offered:
            moved = _first_token(decode, prompt, offered.ticket)
            first_token = time.monotonic() - began
        return confirmed[-1] - child.call("last_write"), first_token, moved.bytes

    with prepared(settings, tokens) as settings, ExitStack() as stack:
        fields, confirmed = settings.model_dump(), list[float]()
        child = ChildObject(stack, TimedPrefill, fields)
        worker = stack.enter_context(Worker(WorkerSettings(role="decode", port=0, **fields)))
        start_pull, vars(worker.connector)["pull"] = worker.connector.pull, noted_pull
        prefill = stack.enter_context(WorkerClient(child.call("address")))
        decode = stack.enter_context(WorkerClient(worker.address))
        exposed, first_token, size = medians(serve, repeats, warm_ups=2)
    return {
        "hardware": hardware(worker.engine.cache.device),
        "tokens": tokens,
        "bytes": int(size),
        "handoff_ms": exposed * 1e3,
        "first_token_ms": first_token * 1e3,
        "share": exposed / first_token,
    }


@dataclass(frozen=True)
class Overlap:
    """The report of `overlap`. A wait runs from prefill's end to the first token."""

    tokens: int
    bytes: int
    transfer_ms: float
    """The transfer's time when nothing overlaps it."""
    serial_wait_ms: float
    overlapped_wait_ms: float
    serial_first_token_ms: float
    overlapped_first_token_ms: float
    hidden: float


def overlap(prefill: WorkerClient, decode: WorkerClient, tokens: int, repeats: int) -> Overlap:
    """Compare giving decode the ticket once prefill is done with giving it at once."""

    def serve(overlapped: bool) -> tuple[Handoff, float, float]:
        prompt, began = random.choices(range(100), k=tokens), time.monotonic()
        with prefill.prefill(prompt) as offered, ThreadPoolExecutor(1) as thread:
            computed = thread.submit(lambda: (offered.wait(), time.monotonic())[1])
            if not overlapped:
                computed.result()
            moved = _first_token(decode, prompt, offered.ticket)
            answered = time.monotonic()
        return moved, answered - computed.result(), answered - began

    def both_ways() -> list[float]:
        alone, *serial = serve(overlapped=False)
        return [1e3 * each for each in (alone.seconds, *serial, *serve(overlapped=True)[1:])]

    moved = serve(overlapped=True)[0]
    transfer, wait, first, hidden_wait, hidden_first = medians(both_ways, repeats, warm_ups=0)
    figures = transfer, wait, hidden_wait, first, hidden_first, (wait - hidden_wait) / transfer
    return Overlap(tokens, moved.bytes, *figures)
