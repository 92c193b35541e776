"""The decode role: reserve blocks, pull the KV that it lacks or else compute it, and sample."""

import logging
from collections.abc import Generator, Iterator
from dataclasses import replace

from kvtransfer import Connector, Handoff, Prompt, Pull, Receipt, Sampling, Step, Ticket
from kvtransfer.errors import PullCancelledError, QuarantinedError, TransferError
from kvtransfer.rpc.v1 import connector_pb2
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.job import Job
from kvtransfer_services.worker.call import Call
from kvtransfer_services.worker.counters import Counters

log = logging.getLogger(__name__)

# A ticket states its own ttl, and must not be able to make us renew without pause.
_SHORTEST_RENEWAL = 0.05


class Decoding:
    """One call of Decode."""

    def __init__(
        self, engine: Engine, connector: Connector, counters: Counters, call: Call, prompt: Prompt
    ) -> None:
        self._engine, self._connector, self._counters = engine, connector, counters
        self._call, self._prompt = call, prompt
        self._pull: Pull | None = None

    def run(
        self, sampling: Sampling, ticket: connector_pb2.Ticket | None, prompt_logprobs: int | None
    ) -> Generator[Step, None, None]:
        job = self._engine.submit(
            self._prompt, sampling, prompt_logprobs=prompt_logprobs, paused=ticket is not None
        )
        try:
            self._call.watch(job)
            handoff = Handoff("local") if ticket is None else self._hand_off(job, ticket)
            yield from self._stream(job, handoff)
        finally:
            if self._pull is None:
                job.close()
            else:  # Until the pull is done, bytes may still land in the blocks.
                self._pull.add_done_callback(lambda _: job.close())

    def _hand_off(self, job: Job, ticket: connector_pb2.Ticket) -> Handoff:
        try:
            receipt = self._fetch(job, Ticket.from_proto(ticket))
        except PullCancelledError:
            raise
        except QuarantinedError as error:
            self._counters.count_failure(error.reason)
            raise
        except TransferError as error:
            self._counters.count_failure(error.reason)
            log.warning(
                "recomputing request %r (%s): %s", self._call.request_id, error.reason, error
            )
            job.resume(0, None)
            return Handoff("recomputed")
        self._counters.count_pull(receipt.tokens)
        job.resume(receipt.tokens, None)
        return Handoff("disaggregated", **vars(receipt))

    def _fetch(self, job: Job, ticket: Ticket) -> Receipt:
        every = max(ticket.ttl / 3, _SHORTEST_RENEWAL)
        try:
            held = self._call.reserve(job, lambda: self._connector.renew(ticket), every)
        except TransferError:
            self._connector.release(ticket)
            raise
        # The last token is computed here, because sampling needs its logits and not just its KV.
        stop = len(self._prompt) - 1
        self._pull = self._connector.pull(
            ticket,
            self._prompt,
            held.blocks,
            start=held.cached,
            stop=stop,
            timeout=self._call.timeout,
        )
        self._call.on_end(self._pull.cancel)
        return self._pull.result(self._call.timeout)

    def _stream(self, job: Job, handoff: Handoff | None) -> Iterator[Step]:
        while True:
            if isinstance(step := self._call.next_event(job), Step):
                yield replace(step, handoff=handoff)
                handoff = None
                if step.finish_reason:
                    return
