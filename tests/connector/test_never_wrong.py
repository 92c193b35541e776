"""The rules of docs/architecture.md, on real servers: right KV or a typed error, and no leak."""

import asyncio
import threading
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from kvtransfer import Prompt, Readers, errors
from kvtransfer.connector.reader.task import PullTask
from kvtransfer.native import jobs
from kvtransfer.transport.ucx import transport as ucx
from kvtransfer.transport.workers import Job, Workers
from tests.connector.conftest import TABLES, TOKENS
from tests.ranks import holds, write
from tests.waiting import wait_until


def untouched(connector):
    return not any(tensor.any() for tensor in connector.cache.tensors)


@pytest.fixture
def paused_write(monkeypatch):
    """A write into a pool lands, but does not end until `resume` is set."""
    started, resume, submit = threading.Event(), threading.Event(), Workers.submit

    def paused(workers, job):
        def end_later():
            started.set()
            assert resume.wait(30)
            workers.loop.post(partial(Job.set, job))

        if job.fields.kind != jobs.WATCH and not resume.is_set():
            job.set = threading.Thread(target=end_later).start
        return submit(workers, job)

    monkeypatch.setattr(ucx, "FEW_FRAGMENTS", 0)  # A direct read is no job of the workers'.
    monkeypatch.setattr(Workers, "submit", paused)
    monkeypatch.setattr(Workers, "assist", lambda *_: None)
    yield started, resume
    resume.set()


def test_an_expired_ticket_gives_no_kv(make_source, make_reader, transport):
    source, reader = make_source(lease_ttl=0.05), make_reader(transport=transport)
    offer = source.offer(TOKENS, TABLES)
    assert offer.wait(10) == "expired"
    write(source.cache, TABLES, range(40), salt="another prompt")
    with pytest.raises(errors.LeaseExpiredError):
        reader.pull(offer.ticket, TOKENS, TABLES).result()
    assert untouched(reader) and source.leases == 0


def test_a_used_ticket_gives_no_kv(make_source, make_reader, transport):
    source, second = make_source(), make_reader(transport=transport)
    ticket = source.offer(TOKENS, TABLES).ticket
    make_reader(transport=transport).pull(ticket, TOKENS, TABLES).result()
    with pytest.raises(errors.TicketReplayedError):
        second.pull(ticket, TOKENS, TABLES).result()
    assert untouched(second) and source.leases == 0


def test_a_replay_does_not_disturb_the_first_pull(make_source, make_reader, transport):
    source, first, second = make_source(), make_reader(transport=transport), make_reader()
    offer = source.offer(TOKENS, TABLES, filled=16)
    pull = first.pull(offer.ticket, TOKENS, TABLES)
    wait_until(lambda: not untouched(first))
    with pytest.raises(errors.TicketReplayedError):
        second.pull(offer.ticket, TOKENS, TABLES).result()
    second.release(offer.ticket)
    second.close()
    offer.advance(40)
    assert pull.result().tokens == 40
    assert holds(first.cache, TABLES, range(40)) and untouched(second)


@pytest.mark.parametrize(
    "other",
    [
        [*TOKENS[:-1], 7],
        TOKENS[:-1],
        Prompt(TOKENS, salt="s"),
        Prompt(TOKENS, adapter="a"),
        Prompt(TOKENS, media=["image"]),
    ],
)
@pytest.mark.parametrize("forged", [False, True])
def test_a_ticket_with_another_prompt_gives_no_kv(make_source, make_reader, other, forged):
    offer, reader = make_source().offer(TOKENS, TABLES), make_reader()
    ticket = (
        replace(offer.ticket, prompt_digest=Prompt.of(other).digest) if forged else offer.ticket
    )
    with pytest.raises(errors.PromptMismatchError):
        reader.pull(ticket, other, TABLES).result()
    assert untouched(reader) and offer.wait(5) == "released"


@pytest.mark.parametrize("forged", [False, True])
def test_a_ticket_of_another_model_gives_no_kv(make_source, make_reader, forged):
    offer, reader = make_source().offer(TOKENS, TABLES), make_reader(model="tuned")
    ticket = replace(offer.ticket, model="tuned") if forged else offer.ticket
    with pytest.raises(errors.ModelMismatchError, match="model 'm', not 'tuned'"):
        reader.pull(ticket, TOKENS, TABLES).result()
    assert untouched(reader) and offer.wait(5) == "released"


@pytest.mark.parametrize("ending", ["revoked", "expired"])
def test_a_lease_that_ends_during_the_read_is_not_confirmed(
    make_source, make_reader, transport, paused_write, ending, monkeypatch
):
    source, reader = make_source(lease_ttl=1), make_reader(transport=transport)
    offer, (started, resume) = source.offer(TOKENS, TABLES, filled=0), paused_write
    pull = reader.pull(offer.ticket, TOKENS, TABLES)
    offer.advance(40)
    assert started.wait(10)
    if ending == "revoked":
        offer.revoke()
    monkeypatch.setattr(PullTask, "_renew_share", mock.AsyncMock())  # As if they were lost.
    assert offer.wait(10) == ending
    write(source.cache, TABLES, range(40), salt="another prompt")
    resume.set()
    with pytest.raises(errors.LeaseLostError, match=ending):
        pull.result()
    assert not untouched(reader)  # The bytes landed, and only the confirmation stopped their use.


def test_a_cancelled_pull_is_done_only_after_its_last_write(
    make_source, make_reader, transport, paused_write
):
    offer, (started, resume) = make_source().offer(TOKENS, TABLES), paused_write
    pull, freed = make_reader(transport=transport).pull(offer.ticket, TOKENS, TABLES), []
    pull.add_done_callback(freed.append)
    assert started.wait(10)
    pull.cancel()
    assert not pull.done() and not freed
    resume.set()
    with pytest.raises(errors.PullCancelledError):
        pull.result()
    assert offer.wait(5) == "released" and wait_until(lambda: freed) == [pull]


def test_a_write_that_does_not_end_quarantines_the_blocks(make_source, make_reader, paused_write):
    offer, (started, resume) = make_source().offer(TOKENS, TABLES), paused_write
    pull = make_reader(peer_timeout=1).pull(offer.ticket, TOKENS, TABLES)
    assert started.wait(10)
    with pytest.raises(errors.QuarantinedError):
        pull.result(timeout=0)
    assert not pull.done()
    resume.set()
    wait_until(pull.done)
    with pytest.raises(errors.DeadlineExceededError):
        pull.result()


@pytest.mark.parametrize("how", ["result", "pull", "close"])
def test_nothing_lands_after_a_pull_gave_up(make_source, make_reader, transport, how):
    offer, reader = make_source().offer(TOKENS, TABLES, filled=0), make_reader(transport=transport)
    pull = reader.pull(offer.ticket, TOKENS, TABLES, timeout=0.1 if how == "pull" else 60)
    if how == "close":
        reader.close()
    with pytest.raises(
        errors.PullCancelledError if how == "close" else errors.DeadlineExceededError
    ):
        pull.result(timeout=0.1 if how == "result" else None)
    offer.advance(40)
    assert offer.wait(5) == "released"
    reader.close()
    assert untouched(reader)


def test_waiting_renews_a_lease_until_its_deadline(make_source, make_reader):
    source, reader = make_source(lease_ttl=1), make_reader()
    queued, pulling = source.offer(TOKENS, TABLES), source.offer(TOKENS, TABLES, filled=1)
    limited = source.offer(TOKENS, TABLES, filled=1, timeout=2.5)
    pull = reader.pull(pulling.ticket, TOKENS, TABLES)
    overdue = make_reader().pull(limited.ticket, TOKENS, TABLES)
    wait_until(lambda: reader.renew(queued.ticket) or overdue.done())
    with pytest.raises(errors.LeaseExpiredError):
        overdue.result()
    pulling.advance(40)
    assert pull.result().tokens == 40
    assert reader.pull(queued.ticket, TOKENS, TABLES).result().tokens == 40
    assert source.leases == 0


def test_a_reader_that_never_comes_costs_only_the_ttl(make_source, make_reader):
    offer = make_source(lease_ttl=1).offer(TOKENS, TABLES, filled=0)
    pull = make_reader().pull(offer.ticket, TOKENS, TABLES, readers=Readers.new(2), rank=1)
    offer.advance(40)
    assert pull.result().tokens == 40
    assert offer.wait(10) == "expired"


def test_a_ticket_given_back_frees_its_blocks_at_once(make_source, make_reader):
    offer, reader = make_source(lease_ttl=600).offer(TOKENS, TABLES), make_reader()
    reader.release(offer.ticket)
    reader.release(offer.ticket)
    assert offer.wait(10) == "released"
    with pytest.raises(errors.LeaseLostError, match="given back"):
        reader.pull(offer.ticket, TOKENS, TABLES).result()


def test_closing_a_source_revokes_its_offers(make_source):
    source = make_source()
    offer = source.offer(TOKENS, TABLES)
    source.close()
    assert offer.wait(0) == "revoked"


@pytest.mark.parametrize(
    "bad", [{"blocks": [0, 1, 4]}, {"blocks": [0, 1]}, {"stop": 41}, {"start": -1}, {"rank": 1}]
)
def test_bad_arguments_leave_the_ticket_usable(make_source, make_reader, bad):
    ticket, reader = make_source().offer(TOKENS, TABLES).ticket, make_reader()
    with pytest.raises(errors.InvalidRequestError):
        reader.pull(ticket, TOKENS, **{"blocks": TABLES, **bad})
    assert reader.pull(ticket, torch.tensor(TOKENS), torch.tensor(TABLES[0])).result().tokens == 40


def test_offers_and_pulls_can_be_awaited(make_source, make_reader):
    source, reader = make_source(), make_reader()

    async def main():
        offer = source.offer(TOKENS, TABLES)
        receipt = await reader.pull(offer.ticket, TOKENS, TABLES)
        assert (receipt.tokens, await offer) == (40, "released")
        unfilled = source.offer(TOKENS, TABLES, filled=0)
        pull = reader.pull(unfilled.ticket, TOKENS, TABLES)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pull, 0.05)
        assert pull.done() and await unfilled == "released"

    asyncio.run(main())
    assert holds(reader.cache, TABLES, range(40))


@pytest.mark.gpu
def test_an_offer_waits_for_the_device_work_that_fills_it(make_source, make_reader, transport):
    source, reader = make_source("cuda"), make_reader("cuda", transport=transport)
    reader.pull(source.offer(TOKENS, TABLES).ticket, TOKENS, TABLES).result()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1 << 30)
        for tensor in source.cache.tensors:
            tensor.fill_(7)
        offer = source.offer(TOKENS, TABLES)
        assert not stream.query()
    reader.pull(offer.ticket, TOKENS, TABLES).result()
    assert all((tensor[3] == 7).all() for tensor in reader.cache.tensors)


@pytest.mark.gpu
def test_a_pull_waits_for_earlier_device_work_on_its_blocks(make_source, make_reader, transport):
    source, reader = make_source("cuda"), make_reader("cuda", transport=transport)
    reader.pull(source.offer(TOKENS, TABLES).ticket, TOKENS, TABLES).result()
    ticket, stream = source.offer(TOKENS, TABLES).ticket, torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1 << 30)
        for tensor in reader.cache.tensors:
            tensor.fill_(7)
        pull = reader.pull(ticket, TOKENS, TABLES)
        assert not stream.query()
    pull.result()
    torch.cuda.synchronize()
    assert holds(reader.cache, TABLES, range(40))
