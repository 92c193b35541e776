"""Real pulls against an owner in another process, who revokes and overwrites at random moments."""

import random
import time
from collections import Counter

import torch

from kvtransfer import KVLayout, PagedCache, Ticket
from kvtransfer.errors import LeaseRevokedError
from tests.cells import mla
from tests.ranks import PROCESSES, connect

LAYOUT = KVLayout.from_parts("m", mla(2), block_size=16)  # Pages of 18 KiB, which `ucx` reads.
AT_ONCE, TOKENS = 16, 32
PATIENT = {"lease_ttl": 300, "peer_timeout": 300}
_OVERWRITTEN = -1


def _pool(device):
    """The cache, and its memory as [layer, lease, word]."""
    cache = PagedCache.allocate(LAYOUT, 2 * AT_ONCE, device)
    memory = torch.empty(0, dtype=torch.int32, device=device).set_(
        cache.tensors[0].untyped_storage()
    )
    return cache, memory.view(2, AT_ONCE, -1)


def _kv(memory, turn):
    """Other words in each place and each turn."""
    places = torch.arange(memory.numel(), dtype=torch.int32, device=memory.device)
    return places.view_as(memory), turn % 4096 * memory.numel() + 1


def _own(pipe, device, transport, seed):
    torch.set_num_threads(1)
    (cache, memory), rng = _pool(device), random.Random(seed)
    with connect(cache, listen="127.0.0.1:0", transport=transport, **PATIENT) as connector:
        for turn, span in iter(pipe.recv, None):
            torch.add(*_kv(memory, turn), out=memory)
            tables = [[2 * n, 2 * n + 1] for n in range(AT_ONCE)]
            offers = [connector.offer([turn] * TOKENS, table) for table in tables]
            pipe.send([bytes(offer.ticket) for offer in offers])
            began = time.perf_counter()
            for moment, n in sorted((rng.uniform(0, span), n) for n in range(AT_ONCE)):
                if (early := began + moment - time.perf_counter()) > 0 and not pipe.poll():
                    time.sleep(early)
                offers[n].revoke()
                memory[:, n] = _OVERWRITTEN


def race(device, transport, pulls, seed, until=lambda endings: False):
    """Count how the pulls end: "won", "refused", "refused after bytes landed", or "wrong".

    The span of the owner's moments is tuned as it goes, so that about half of them win.
    """
    ours, theirs = PROCESSES.Pipe()
    owner = PROCESSES.Process(target=_own, args=(theirs, device, transport, seed), daemon=True)
    owner.start()
    (cache, memory), endings, span = _pool(device), Counter(), 0.02
    try:
        with connect(cache, transport=transport, **PATIENT) as connector:
            for turn in range(-(-pulls // AT_ONCE)):
                memory.zero_()
                ours.send((turn, span))
                started = [
                    connector.pull(Ticket.from_bytes(ticket), [turn] * TOKENS, [2 * n, 2 * n + 1])
                    for n, ticket in enumerate(ours.recv())
                ]
                won = [_wins(pull, transport) for pull in started]
                exact = (memory == torch.add(*_kv(memory, turn))).all(2).all(0).tolist()
                for wins, right, landed in zip(won, exact, memory[0, :, 0].tolist(), strict=True):
                    refused = "refused after bytes landed" if landed else "refused"
                    endings[refused if not wins else "won" if right else "wrong"] += 1
                span *= 1.5 ** (1 - 2 * sum(won) / AT_ONCE)
                if until(endings):
                    break
    finally:
        owner.kill()
        owner.join()
    return endings


def _wins(pull, transport):
    try:
        assert pull.result().transport == transport
    except LeaseRevokedError:
        return False
    return True
