"""The decode role: reserve blocks, pull the KV that it lacks or else compute it, and sample."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from kvtransfer import Handoff, Sampling, Step, Ticket
from kvtransfer_services.engine.engine import Job
from kvtransfer_services.worker.adapter import WorkerAdapter
from kvtransfer_services.worker.call import Call


def decode(
    adapter: WorkerAdapter, call: Call, sampling: Sampling, n: int, generated: Sequence[int]
) -> Generator[Step, None, None]:
    """Stream `n` samples that continue the prompt and what was `generated` elsewhere."""
    began, answers = time.monotonic(), defaultdict[int, list[int]](list)
    prompt, logprobs = call.prompt, call.prompt_logprobs
    loads = call.ticket is not None or adapter.uses_store(call)
    job = adapter.engine.submit(
        prompt, sampling, n=n, generated=generated, prompt_logprobs=logprobs, paused=loads
    )
    context = replace(prompt, tokens=(*prompt.tokens, *generated))
    with adapter.loading(call, job, context) as load:
        if call.ticket is not None and call.is_retry:  # Its pull failed before the store's did.
            load.handoff = Handoff("recomputed")
        elif call.ticket is not None:
            load.accept(partial(Ticket.from_proto, call.ticket))
            load.release_rejected()
        if loads:
            reserved = call.reserve(job, load.renew, load.renewal_interval)
            job.resume(adapter.fill(call, load, reserved), None, load.converted)
        kv_seconds = time.monotonic() - began
        try:
            for step in _stream(call, job, n, load.handoff):
                answers[step.sample] += step.tokens
                yield replace(step, kv_seconds=kv_seconds) if step.handoff else step
        finally:
            for answer in answers.values():  # The last token of an answer has no KV.
                adapter.save(load, replace(context, tokens=(*context.tokens, *answer[:-1])))


def score(adapter: WorkerAdapter, call: Call) -> Generator[Step, None, None]:
    """Compute a prompt, and generate nothing."""
    job = adapter.engine.submit(call.prompt, None, prompt_logprobs=call.prompt_logprobs)
    with closing(job):
        call.watch(job)
        cached = call.reserve(job).cached
        *_, last = call.progress(job, len(call.prompt))
    yield Step((), "length", Handoff("local"), (), last.prompt_logprobs, cached)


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
