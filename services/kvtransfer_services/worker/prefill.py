"""The prefill role: reserve blocks, offer them at once, and fill them behind a watermark."""

from collections.abc import Iterator
from functools import partial

from kvtransfer import Connector, Offer, Prompt
from kvtransfer.errors import LeaseLostError
from kvtransfer.rpc.v1.connector_pb2 import Watermark
from kvtransfer.rpc.v1.worker_pb2 import PrefillEvent
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.job import Computed, Job
from kvtransfer_services.worker.call import Call


def prefill(
    engine: Engine, connector: Connector, call: Call, prompt: Prompt, prompt_logprobs: int | None
) -> Iterator[PrefillEvent]:
    job = engine.submit(prompt, None, prompt_logprobs=prompt_logprobs, paused=True)
    try:
        call.watch(job)
        reserved = call.reserve(job)
        offer = connector.offer(prompt, reserved.blocks, filled=reserved.cached)
    except BaseException:
        job.close()
        raise
    try:
        # A prompt that is being scored must be finished, whatever becomes of its lease.
        if prompt_logprobs is None:
            offer.add_done_callback(partial(_interrupt, job))
        job.resume(0, partial(_advance, offer, engine.layers))
        yield PrefillEvent(ticket=offer.ticket.to_proto(), cached_tokens=reserved.cached)
        yield from _fill(call, job, offer)
    except BaseException:
        offer.revoke()
        raise
    finally:
        # The blocks belong to the lease, which outlives the call. Only its end frees them.
        offer.add_done_callback(lambda _: job.close())


def _interrupt(job: Job, offer: Offer) -> None:
    job.close()
    job.post(LeaseLostError(f"the lease was {offer.wait()} before the prompt was computed"))


def _advance(offer: Offer, depth: int, tokens: int, layers: int) -> None:
    """Each layer may leave while the next is computed, so only the last one's transfer shows."""
    offer.advance(tokens, layers=layers if layers < depth else None)


def _fill(call: Call, job: Job, offer: Offer) -> Iterator[PrefillEvent]:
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
        yield PrefillEvent(watermark=Watermark(tokens=event.tokens))
    scores = [logprobs.to_proto() for logprobs in event.prompt_logprobs]
    yield PrefillEvent(done=PrefillEvent.Done(prompt_logprobs=scores))
