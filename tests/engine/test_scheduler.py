"""The real scheduler over a simulated pool, whose slots remember the prefix behind their KV."""

from hypothesis import given, settings
from hypothesis import strategies as st

from kvtransfer.client import Sampling
from kvtransfer_services.engine.request import Request
from kvtransfer_services.engine.scheduler import BlockPool, Scheduler

BLOCK, BLOCKS = 4, 8


def slots(request, start, stop):
    return {at: (request.blocks[at // BLOCK], at % BLOCK) for at in range(start, stop)}


def write(memory, request, start, stop):
    memory |= {slot: request.tokens[: at + 1] for at, slot in slots(request, start, stop).items()}


@st.composite
def requests(draw):
    length = draw(st.integers(1, BLOCK * BLOCKS - 1))
    kind = draw(st.sampled_from(["offered", "local", "pulled"]))
    sampling = Sampling(max_tokens=draw(st.integers(1, BLOCK * BLOCKS - length)))
    # Few distinct prompts, so that many share a prefix.
    fork = draw(st.integers(0, length))
    tokens = [0] * fork + [draw(st.integers(0, 1))] * (length - fork)
    return Request(tokens, None if kind == "offered" else sampling, paused=kind == "pulled")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(requests(), max_size=8), st.integers(1, 5), st.integers(1, 40), st.integers(0, 2**32)
)
def test_every_request_ends_and_reads_only_its_own_kv(arrivals, seats, budget, delays):
    pool = BlockPool(BLOCKS, BLOCK)
    scheduler, memory, live, lent = Scheduler(pool, seats, budget), {}, list(arrivals), {}
    for request in arrivals:
        scheduler.add(request)
    for step in range(5000):
        for request in scheduler.admit():
            if request.paused or request.sampling is None:
                lent[request] = list(request.blocks)
        spans = scheduler.schedule()
        assert sum(map(len, spans)) <= budget
        assert len(spans) <= seats
        assert all(request.blocks == blocks for request, blocks in lent.items())
        held = [block for request in live for block in request.blocks]
        assert len(set(held)) == pool.in_use
        for span in spans:
            request = span.request
            assert not request.paused
            assert all(held.count(block) == 1 for block in request.blocks[span.start // BLOCK :])
            write(memory, request, span.start, span.stop)
            read = slots(request, 0, span.stop)
            assert all(memory[slot] == request.tokens[: at + 1] for at, slot in read.items())
            scheduler.advance(span)
            if span.samples:
                request.tokens.append(0)
                if request.generated == request.sampling.max_tokens:
                    scheduler.remove(request)
                    live.remove(request)
            elif not request.pending:
                scheduler.retire(request)
        # Transfers end late, and in no particular order.
        ended = [request for request in lent if request.paused or not request.pending]
        if ended and (not spans or delays >> step % 32 & 1):
            request = ended[delays % len(ended)]
            del lent[request]
            if request.paused:
                request.paused, request.computed = False, request.prompt_len - 1
                write(memory, request, request.cached, request.computed)
            else:
                scheduler.remove(request)
                live.remove(request)
        if not live:
            break
    assert (live, pool.in_use) == ([], 0)


def test_decode_tokens_go_before_the_chunks_of_an_older_prompt():
    scheduler = Scheduler(BlockPool(BLOCKS, BLOCK), 4, 6)
    long, decoding = Request([0] * 20, Sampling()), Request([0] * 5, Sampling())
    scheduler.add(long)
    scheduler.add(decoding)
    scheduler.admit()
    decoding.computed = 4
    spans = [(span.request, span.start, span.stop) for span in scheduler.schedule()]
    assert spans == [(decoding, 4, 5), (long, 0, 5)]


def test_a_large_request_is_not_overtaken_by_small_ones():
    scheduler = Scheduler(BlockPool(BLOCKS, BLOCK), 4, 100)
    first, large, small = Request([0] * 20), Request([0] * 20), Request([0])
    for request in (first, large, small):
        scheduler.add(request)
    assert scheduler.admit() == [first]
    scheduler.remove(first)
    assert scheduler.admit() == [large, small]
