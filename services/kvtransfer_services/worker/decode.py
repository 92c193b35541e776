"""The decode role: reserve blocks, pull the KV that it lacks or else compute it, and sample."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from kvtransfer import Handoff, Prompt, Receipt, Sampling, Step, Ticket
from kvtransfer.errors import TransferError
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer.rpc.v1 import connector_pb2
from kvtransfer_services.engine.job import Computed, Job, Reserved
from kvtransfer_services.worker.call import Call
from kvtransfer_services.worker.work import Work

# A ticket states its own ttl, and must not be able to make us renew without pause.
_SHORTEST_RENEWAL = 0.05


def decode(
    work: Work,
    prompt: Prompt,
    sampling: Sampling,
    ticket: connector_pb2.Ticket | None,
    *,
    n: int,
    generated: Sequence[int],
    prompt_logprobs: int | None,
) -> Generator[Step, None, None]:
    began = time.monotonic()
    loads = work.stored is not None and ticket is None and prompt_logprobs is None
    job = work.engine.submit(
        prompt,
        sampling,
        n=n,
        generated=generated,
        prompt_logprobs=prompt_logprobs,
        paused=ticket is not None or loads,
    )
    context = replace(prompt, tokens=(*prompt.tokens, *generated))
    answers = defaultdict[int, list[int]](list)
    try:
        work.call.watch(job)
        handoff = Handoff("local")
        if ticket is not None:
            handoff = _hand_off(work, job, context, ticket)
        elif loads and (receipt := work.load(context, work.call.reserve(job))):
            handoff = _handoff("local", receipt)
        if ticket is not None or loads:
            job.resume(handoff.tokens, None, work.converted)
        kv_seconds = time.monotonic() - began
        for step in _stream(work.call, job, n, handoff):
            answers[step.sample] += step.tokens
            yield replace(step, kv_seconds=kv_seconds) if step.handoff else step
    finally:
        work.close(job)
        if work.stored and work.converted and len(context) >= ENTRY_TOKENS:
            work.stored.count("dropped", 1)
        elif work.stored:  # The last token of an answer has no KV.
            for answer in answers.values():
                work.stored.save_later(replace(context, tokens=(*context.tokens, *answer[:-1])))


def score(work: Work, prompt: Prompt, prompt_logprobs: int | None) -> Generator[Step, None, None]:
    """Compute a prompt, and generate nothing."""
    job = work.engine.submit(prompt, None, prompt_logprobs=prompt_logprobs)
    try:
        work.call.watch(job)
        cached = work.call.reserve(job).cached
        event = Computed(0)
        while event.tokens < len(prompt):
            heard = work.call.next_event(job)
            assert isinstance(heard, Computed)
            event = heard
    finally:
        job.close()
    yield Step((), "length", Handoff("local"), (), event.prompt_logprobs, cached)


def _hand_off(work: Work, job: Job, context: Prompt, message: connector_pb2.Ticket) -> Handoff:
    with work.or_recompute():
        ticket = Ticket.from_proto(message)
        # The last token is computed here, because sampling needs its logits and not just its KV.
        receipt = work.pull(ticket, context, _reserve(work, job, ticket), len(context) - 1)
        return _handoff("disaggregated", receipt)
    return Handoff("recomputed")


def _handoff(route: str, receipt: Receipt) -> Handoff:
    return Handoff(route, receipt.transport, receipt.tokens, receipt.bytes, receipt.seconds)


def _reserve(work: Work, job: Job, ticket: Ticket) -> Reserved:
    every = max(ticket.ttl / 3, _SHORTEST_RENEWAL)
    try:
        return work.call.reserve(job, lambda: work.connector.renew(ticket), every)
    except TransferError:
        work.connector.release(ticket)
        raise


def _stream(call: Call, job: Job, n: int, handoff: Handoff | None) -> Iterator[Step]:
    begun, ended = set[int](), set[int]()

    def drop(sample: int) -> None:
        if sample in begun:
            job.drop(sample)
            job.post(Step((), "stop", sample=sample))

    call.drop = drop
    while len(ended) < n:
        step = call.next_event(job)
        if isinstance(step, Step) and step.sample not in ended:
            (ended if step.finish_reason else begun).add(step.sample)
            yield replace(step, handoff=handoff) if handoff else step
            handoff = None
