"""Offers what the prefix cache holds of a prompt, to another worker or to the store."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kvtransfer import Connector, Offer, Prompt
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.job import Reserved


@contextmanager
def offer_cached(
    engine: Engine, connector: Connector, prompt: Prompt, least: int, timeout: float
) -> Iterator[Offer | None]:
    """None, unless it holds at least so many tokens. Leaving the block revokes the offer."""
    with ExitStack() as stack:
        job, offer = engine.hold(prompt), None
        stack.callback(job.close)
        if isinstance(held := job.wait(timeout), Reserved) and held.cached >= least:
            offer = connector.offer(prompt.prefix(held.cached), held.blocks, timeout=timeout)
            stack.callback(offer.revoke)
            # The blocks come free once they are read, though a store then goes on to its disk.
            offer.add_done_callback(lambda _: job.close())
        yield offer
