"""The prefill role: reserve blocks, offer them at once, and fill them behind a watermark."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial

from kvtransfer import Offer, Prompt, Ticket
from kvtransfer.errors import LeaseLostError
from kvtransfer.rpc.v1.connector_pb2 import Watermark
from kvtransfer.rpc.v1.worker_pb2 import PrefillEvent
from kvtransfer_services.engine.job import Computed, Job, Reserved
from kvtransfer_services.worker.call import Call
from kvtransfer_services.worker.work import Work

_PATIENCE = 1.0
"""Seconds for which a decode worker's blocks may wait for ours. Ours may be leased to requests
that wait for those, so a longer wait could be for ever."""


def prefill(
    work: Work, prompt: Prompt, prefix: Ticket | None, prompt_logprobs: int | None, to_store: bool
) -> Iterator[PrefillEvent]:
    """`prefix` is another worker's offer of the prompt's start."""
    job = work.engine.submit(prompt, None, prompt_logprobs=prompt_logprobs, paused=True)
    try:
        work.call.watch(job)
        reserved, pulled = _reserve(work, job, prompt, prefix)
        if prompt_logprobs is None:  # Scores need logits, which no store holds.
            loaded = work.load(prompt, replace(reserved, cached=reserved.cached + pulled))
            pulled += loaded.tokens if loaded else 0
        cached = reserved.cached + pulled
        offer = work.connector.offer(prompt, reserved.blocks, filled=cached)
    except BaseException:
        work.close(job)
        raise
    try:
        # A prompt that is being scored must be finished, whatever becomes of its lease.
        if prompt_logprobs is None:
            offer.add_done_callback(partial(_interrupt, job))
        job.resume(pulled, partial(_advance, offer))
        work.call.backlog = len(prompt) - cached
        yield PrefillEvent(ticket=offer.ticket.to_proto(), cached_tokens=cached)
        done = yield from _fill(work.call, job, offer)
        if work.stored:
            (work.stored.save_now if to_store else work.stored.save_later)(prompt)
        yield done
    except BaseException:
        offer.revoke()
        raise
    finally:
        # The blocks belong to the lease, which outlives the call. Only its end frees them.
        offer.add_done_callback(lambda _: job.close())


def _reserve(work: Work, job: Job, prompt: Prompt, prefix: Ticket | None) -> tuple[Reserved, int]:
    """The job's blocks, and how many tokens were pulled into them."""
    if prefix is None:
        return work.call.reserve(job), 0
    if not isinstance(reserved := job.wait(_PATIENCE), Reserved):
        work.connector.release(prefix)
        return work.call.reserve(job), 0
    start = prompt.prefix(prefix.tokens)
    with work.or_recompute():
        # A step that computes the last token is what enters the pulled ones in the prefix cache.
        receipt = work.pull(prefix, start, reserved, min(len(start), len(prompt) - 1))
        # All that prefill holds is offered as its own dtype's, so it computes what was converted.
        return reserved, 0 if receipt.converted else receipt.tokens
    return reserved, 0


def _interrupt(job: Job, offer: Offer) -> None:
    job.close()
    job.post(LeaseLostError(f"the lease was {offer.wait()} before the prompt was computed"))


def _advance(offer: Offer, tokens: int, layers: int) -> None:
    """Each layer may leave while the next is computed, so only the last one's transfer shows."""
    offer.advance(tokens, layers=layers)


def _fill(call: Call, job: Job, offer: Offer) -> Generator[PrefillEvent, None, PrefillEvent]:
    event = Computed(0)
    while event.tokens < offer.ticket.tokens:
        try:
            heard = call.next_event(job)
        except LeaseLostError:
            # A reader needs all but the last token, so it may be satisfied before we are done.
            if offer.wait() == "released":
                break
            raise
        assert isinstance(heard, Computed)
        event = heard
        call.backlog = offer.ticket.tokens - event.tokens
        yield PrefillEvent(watermark=Watermark(tokens=event.tokens))
    scores = [logprobs.to_proto() for logprobs in event.prompt_logprobs]
    return PrefillEvent(done=PrefillEvent.Done(prompt_logprobs=scores))
