"""Bugs that can be planted in the product, to show that each invariant can fail."""

from unittest import mock

from tests.simulation.product import module


def _patch(owner, name):
    def plant(make):
        return lambda: mock.patch.object(owner, name, make(getattr(owner, name)))

    return plant


@_patch(module("reader.connections").SourceConnection, "call")
def no_confirmation(call):
    """The reader gives its share back after the last byte, and does not ask."""
    return lambda peer, method, *rest, **named: call(
        peer, "Release" if method == "Confirm" else method, *rest, **named
    )


@_patch(module("source.leases").LeaseTable, "confirm")
def empty_confirmation(confirm):
    """The source says yes, whatever became of the lease."""
    return lambda table, *share: table.release(*share)


@_patch(module("adapter.policy").Load, "close")
def no_quarantine(close):
    """The job is closed without waiting for its pull."""

    def forget_pull(load):
        close(load)
        load.pull = None

    return forget_pull


@_patch(module("ucx.staging").StagingSender, "_holds")
def slots_not_leased(holds):
    return lambda stager, tenant: False


@_patch(module("engine.scheduler").BlockPool, "release")
def table_not_emptied(release):
    return lambda pool, table: release(pool, list(table))


@_patch(module("source.leases").LeaseTable, "expire")
def no_expiry(expire):
    return lambda table, now: None


BUGS = {
    "no-confirmation": no_confirmation,
    "empty-confirmation": empty_confirmation,
    "no-quarantine": no_quarantine,
    "slots-not-leased": slots_not_leased,
    "table-not-emptied": table_not_emptied,
    "no-expiry": no_expiry,
}
