"""Offers what the prefix cache holds of a prompt, so that another worker need not compute it."""

from collections.abc import Generator

from kvtransfer import Prompt, Ticket
from kvtransfer_services.worker.work import Work


def offer_cached(work: Work, prompt: Prompt) -> Generator[Ticket, None, None]:
    job = work.engine.hold(prompt)
    try:
        work.call.watch(job)
        held = work.call.reserve(job)
        if not held.cached:
            return
        start = prompt.prefix(held.cached)
        offer = work.connector.offer(start, held.blocks, timeout=work.call.timeout)
        try:
            work.call.on_end(offer.revoke)
            yield offer.ticket
            offer.wait()
        finally:
            offer.revoke()
    finally:
        job.close()
