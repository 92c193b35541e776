"""The prefill role: reserve blocks, offer them at once, and fill them behind a watermark."""

from collections.abc import Iterator

from kvtransfer import Connector, Offer, Prompt
from kvtransfer.errors import LeaseLostError
from kvtransfer.rpc.v1.connector_pb2 import Watermark
from kvtransfer.rpc.v1.worker_pb2 import PrefillEvent
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.job import Computed, Job
from kvtransfer_services.worker.call import Call


def prefill(
    engine: Engine, connector: Connector, call: Call, prompt: Prompt
) -> Iterator[PrefillEvent]:
    job = engine.submit(prompt.tokens, None)
    try:
        call.watch(job)
        offer = connector.offer(prompt, call.reserve(job), filled=0)
    except BaseException:
        job.close()
        raise

    # From here on the blocks belong to the lease, which outlives the call. Only its end frees them.
    def lease_ended(offer: Offer) -> None:
        job.close()
        job.post(LeaseLostError(f"the lease was {offer.wait()} before the prompt was computed"))

    offer.add_done_callback(lease_ended)
    try:
        yield PrefillEvent(ticket=offer.ticket.to_proto())
        yield from _fill(call, job, offer)
    except BaseException:
        offer.revoke()
        raise
    yield PrefillEvent(done=PrefillEvent.Done())


def _fill(call: Call, job: Job, offer: Offer) -> Iterator[PrefillEvent]:
    filled = 0
    while filled < offer.ticket.tokens:
        try:
            event = call.next_event(job)
        except LeaseLostError:
            # A reader needs all but the last token, so it may be satisfied before we are done.
            if offer.wait() == "released":
                return
            raise
        assert isinstance(event, Computed)
        filled = event.tokens
        offer.advance(filled)  # The engine reports a step only once the device has finished it.
        yield PrefillEvent(watermark=Watermark(tokens=filled))
