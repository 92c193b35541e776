"""The prefill role: reserve blocks, offer them at once, and fill them behind a watermark."""

from collections.abc import Generator, Iterator
from functools import partial

from kvtransfer import Offer, Ticket
from kvtransfer.adapter.policy import PREFIX_WAIT
from kvtransfer.errors import LeaseLostError
from kvtransfer.rpc.v1.connector_pb2 import Watermark
from kvtransfer.rpc.v1.worker_pb2 import PrefillEvent
from kvtransfer_services.engine.engine import Computed, Job, Reserved
from kvtransfer_services.worker.adapter import WorkerAdapter
from kvtransfer_services.worker.call import Call


def prefill(adapter: WorkerAdapter, call: Call, to_store: bool) -> Iterator[PrefillEvent]:
    """Stream a ticket, then the progress. The call's own ticket may be for the prompt's start."""
    prompt = call.prompt
    prefix = None if call.ticket is None or call.is_retry else Ticket.from_proto(call.ticket)
    job = adapter.engine.submit(prompt, None, prompt_logprobs=call.prompt_logprobs, paused=True)
    with adapter.loading(call, job, prompt) as load:
        load.accept(lambda: prefix, prefix=True)
        load.release_rejected()
        if not isinstance(reserved := job.wait(PREFIX_WAIT if prefix else 0), Reserved):
            load.release()
            reserved = call.reserve(job)
        # All that prefill holds is offered as its own dtype's, so it computes what was converted.
        pulled = adapter.fill(call, load, reserved, keep_converted=False)
        cached = reserved.cached + pulled
        offer = adapter.offer(prompt, reserved, filled=cached)
        try:
            # A prompt that is being scored must be finished, whatever becomes of its lease.
            if call.prompt_logprobs is None:
                offer.add_done_callback(partial(_interrupt, job))
            # Each layer may leave while the next is computed, so only the last transfer shows.
            job.resume(pulled, lambda tokens, layers: offer.advance(tokens, layers=layers))
            call.backlog = len(prompt) - cached
            yield PrefillEvent(ticket=offer.ticket.to_proto(), cached_tokens=cached)
            done = yield from _compute(call, job, offer)
            adapter.save(load, prompt, now=to_store)
            yield done
        except BaseException:
            offer.revoke()
            raise


def _interrupt(job: Job, offer: Offer) -> None:
    job.close()
    job.post(LeaseLostError(f"the lease was {offer.wait()} before the prompt was computed"))


def _compute(call: Call, job: Job, offer: Offer) -> Generator[PrefillEvent, None, PrefillEvent]:
    """Yield each step's watermark, and return the call's last event."""
    event = Computed(0)
    try:
        for event in call.progress(job, offer.ticket.tokens):
            call.backlog = offer.ticket.tokens - event.tokens
            yield PrefillEvent(watermark=Watermark(tokens=event.tokens))
    except LeaseLostError:
        # A reader needs all but the last token, so it may be satisfied before we are done.
        if offer.wait() != "released":
            raise
    scores = [logprobs.to_proto() for logprobs in event.prompt_logprobs]
    return PrefillEvent(done=PrefillEvent.Done(prompt_logprobs=scores))
