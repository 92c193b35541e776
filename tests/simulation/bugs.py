"""Bugs that can be planted in the product, to show that each invariant can fail."""

from contextlib import contextmanager, nullcontext, suppress
from unittest import mock

from tests.simulation import clock, machine, network
from tests.simulation.product import leases, module

_PullTask, _readers = module("reader.task").PullTask, module("reader.leases")
_source = module("source.leases")


def _patch(owner, name):
    def plant(make):
        return lambda: mock.patch.object(owner, name, make(getattr(owner, name)))

    return plant


def _past_the_tables_assertion(plant):
    """The lease table asserts that it knows each lease whose word holds. A bug that breaks this
    would end the run there, before any KV is used."""

    @_patch(_source.LeaseTable, "_held")
    def lenient(held):
        def unchecked(table, operation, *arguments):
            with suppress(AssertionError):
                return held(table, operation, *arguments)
            if operation != leases.CONFIRM:
                _source.status.check(_source.status.EXPIRED, "the source")
            return None

        return unchecked

    @contextmanager
    def both():
        with plant(), lenient():
            yield

    return both


@_patch(_readers._NativeLeases, "call")
def no_confirmation(call):
    """The reader gives its share back after the last byte, and does not read the word."""
    return lambda self, operation, share: call(
        self, leases.RELEASE if operation == leases.CONFIRM else operation, share
    )


@_patch(leases, "operate")
def empty_confirmation(operate):
    """A confirmation succeeds, whatever became of the lease."""

    def always(table, bell, operation, address):
        result, reader = operate(table, bell, operation, address), leases.Reader(address)
        if operation != leases.CONFIRM:
            return result
        network.current.confirmed.add((reader.key_0, reader.rank))
        return 0

    return always


@_patch(_PullTask, "_read")
def early_confirmation(read):
    """The word is read beside the last bytes, and not after them."""

    async def confirm_first(task, rank, moves, sink):
        if rank.share.filled.tokens >= task._spec.tokens.stop and rank.peer.link.table:
            await rank.peer.leases.call(leases.CONFIRM, rank.share)
            rank.peer = mock.Mock(wraps=rank.peer, **vars(rank.peer) | {"leases": mock.AsyncMock()})
        await read(task, rank, moves, sink)

    return confirm_first


@_patch(_readers.MappedLeases, "__init__")
def dead_owner_trusted(init):
    return lambda self, rpc, table, alive, *rest: init(self, rpc, table, lambda: True, *rest)


@_patch(_source.LeaseTable, "_end")
def word_ended_late(end):
    """The owner takes its blocks back, and changes the lease's word only afterwards."""

    def late(table, lease, ending):
        if table.ending(lease):
            return end(table, lease, ending)
        lease.state = _source.LeaseState.REVOKED
        del table._live[lease.id], table._by_slot[lease.slot]
        slot = table._shared.address + lease.slot
        clock.current.spawn(lambda: (clock.current.sleep(0.5), leases.end(slot, ending)))
        return table._ended.append(lease)

    return late


@_patch(leases, "compare_and_swap")
def claim_not_atomic(_):
    def load_then_store(address, old, new):
        if equal := machine.load(address) == old:
            clock.current.sleep(0.001)
            machine.store(address, new)
        return equal

    return load_then_store


@_patch(module("reader.pull").PullState, "writing")
def lanes_not_drained(writing):
    """A pull that has ended is done at once, although a native thread may be in mid-tile."""
    return lambda state: state.check() or nullcontext()


@_patch(module("adapter.policy").Load, "close")
def no_quarantine(close):
    """The job is closed without waiting for its pull."""

    def forget_pull(load):
        close(load)
        load.pull = None

    return forget_pull


@_patch(module("native.slots"), "_is_held")
def slots_not_leased(is_held):
    return lambda slot: False


@_patch(module("engine.scheduler").BlockPool, "release")
def table_not_emptied(release):
    return lambda pool, table: release(pool, list(table))


@_patch(_source.LeaseTable, "expire")
def no_expiry(expire):
    return lambda table, now: None


BUGS = {
    "no-confirmation": no_confirmation,
    "empty-confirmation": _past_the_tables_assertion(empty_confirmation),
    "early-confirmation": early_confirmation,
    "dead-owner-trusted": dead_owner_trusted,
    "word-ended-late": _past_the_tables_assertion(word_ended_late),
    "claim-not-atomic": claim_not_atomic,
    "lanes-not-drained": lanes_not_drained,
    "no-quarantine": no_quarantine,
    "slots-not-leased": slots_not_leased,
    "table-not-emptied": table_not_emptied,
    "no-expiry": no_expiry,
}
