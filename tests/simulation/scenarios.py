"""What is done to the simulated workers. Each scenario is a function of its seed."""

import itertools

from kvtransfer import KVLayout, Prompt, Readers, Sampling, Sharding, Ticket
from kvtransfer.errors import QuarantinedError, TransferError
from kvtransfer.rpc.codec import prompt_to_proto
from kvtransfer.rpc.v1 import worker_pb2 as pb
from tests.simulation import clock, network, world
from tests.simulation.clock import Violation
from tests.simulation.network import Stream
from tests.simulation.world import MAX_LENGTH, TRANSPORTS, Node

_ROLES = ("prefill", "decode")
_ANSWER = 3
_SETTLE_SECONDS = 20


def _prefill(node, tokens, prefix=None):
    request = pb.PrefillRequest(prompt=prompt_to_proto(Prompt(tokens)), ticket=prefix)
    return Stream(node, "Prefill", request)


def _decode(node, tokens, ticket):
    sampling, prompt = Sampling(max_tokens=_ANSWER).to_proto(), prompt_to_proto(Prompt(tokens))
    return Stream(node, "Decode", pb.DecodeRequest(prompt=prompt, sampling=sampling, ticket=ticket))


def _first(call):
    call.wait(lambda: call.events)
    return call.events[0] if call.events else None


def _check_answer(call, tokens):
    call.wait()
    tokens = list(tokens)
    for step in call.events:
        if list(step.tokens) != [world.next_token(tokens)]:
            raise Violation("a wrong token")
        tokens += step.tokens
    route = call.events[0].handoff.route if call.events else "no answer"
    network.current.seen[route] += 1
    return len(call.events) == _ANSWER and route


def _together(*works):
    tasks = [clock.current.spawn(work) for work in works]
    clock.current.wait(lambda: all(task.dead for task in tasks))


def _settle(parties):
    """Once the faults have ceased, all must come free by itself."""
    network.current.faults = clock.current.stalls = 0
    network.current.hook = lambda what: None
    for seconds in range(_SETTLE_SECONDS, -1, -1):
        clock.current.sleep(1)
        try:
            for party in parties:
                party.check_idle()
            return
        except Violation:
            if not seconds:
                raise


def _nodes(transport, count, random):
    def node(role, number):
        size = random.choice([2, 4])
        blocks = random.choice([1, 2]) * MAX_LENGTH // size
        sizes = {"block_size": size, "num_blocks": blocks, "max_num_batched_tokens": 8}
        return Node(role, number, **sizes, **world.choose(transport))

    return ([node(role, number) for number in range(count)] for role in _ROLES)


def _serves_again(prefill, decode):
    """No failure may condemn a pair, or leave a wrong block in a prefix cache."""
    for first in range(40, 44):  # A stale reply may fail one pull on each kept connection.
        tokens = [first, *range(10)]
        ticket = _first(_prefill(prefill, tokens)).ticket
        if _check_answer(_decode(decode, tokens, ticket), tokens) == "disaggregated":
            return
    raise Violation("a healthy pair no longer transfers")


def cluster(seed):
    """2P2D in small pools, under a router that cancels, dawdles and mixes tickets up."""
    random, sleep = clock.current.random, clock.current.sleep
    prefills, decodes = _nodes(TRANSPORTS[seed % len(TRANSPORTS)], 2, random)
    network.current.faults = random.choice([0, 0.01, 0.05])
    clock.current.stalls = random.choice([0, 0.002, 0.01])
    tickets, stalled_copies = [], random.choice([0, 0.1])

    def perhaps_cancelled(call):
        if random.random() < 0.15:
            clock.current.spawn(lambda: (sleep(random.expovariate(10)), call.cancel()))
        return call

    def request():
        sleep(random.expovariate(2))
        tokens = [random.randrange(2)] * random.randrange(8)  # So that prefixes are shared.
        tokens += random.choices(range(40), k=random.randrange(1, 14))
        prefix = holder = None
        if random.random() < 0.2:
            request = pb.OfferCachedRequest(prompt=prompt_to_proto(Prompt(tokens)))
            holder = Stream(random.choice(decodes), "OfferCached", request)
            prefix = _first(perhaps_cancelled(holder))
        prefill = perhaps_cancelled(_prefill(random.choice(prefills), tokens, prefix))
        if event := _first(prefill):
            tickets.append(event.ticket)
        ticket = (
            random.choice(tickets) if tickets and random.random() < 0.1 else event and event.ticket
        )
        sleep(random.uniform(0, 3) if random.random() < 0.1 else 0)
        nodes = random.choices(decodes, k=random.choices([0, 1, 2], [1, 8, 1])[0])
        for call in [perhaps_cancelled(_decode(node, tokens, ticket)) for node in nodes]:
            _check_answer(call, tokens)
        prefill.wait()

    def stall_a_copy(what):
        """A copy outlasts its lease, and meanwhile other requests want the source's blocks."""
        if what == "a copy lands" and random.random() < stalled_copies:
            network.current.seen["stalled copy"] += 1
            clock.current.note("the copy stalls")
            sleep(1.5 * network.TIMEOUT)
            for node in prefills:
                _prefill(node, [45] * (MAX_LENGTH - _ANSWER))
            sleep(0.5 * network.TIMEOUT)

    def accidents():
        for _ in range(random.randrange(3)):
            sleep(random.expovariate(2))
            node = random.choice([*prefills, *decodes])
            if random.random() < 0.5:
                clock.current.note(f"{node.name} is frozen")
                node.host.frozen_until = clock.current.now + random.uniform(0, 4)
                network.current.seen["freeze"] += 1
            else:
                node.kill()
                node.start()
                network.current.seen["restart"] += 1

    network.current.hook = stall_a_copy
    _together(accidents, *[request] * 8)
    _settle([*prefills, *decodes])
    _serves_again(prefills[0], decodes[0])


_EVENTS = ("abort", "expiry", "restart")
_STEPS = {"local": 7, "ucx": 6, "ucx packed": 12, "zmq": 11}
"""Of an undisturbed hand-off, and one more."""
_PLANS = [
    (transport, list(zip(places, order, strict=True)))
    for transport, steps in _STEPS.items()
    for places in itertools.combinations_with_replacement(range(steps), len(_EVENTS))
    for order in itertools.permutations(_EVENTS)
]
ORDERS = len(_PLANS)
_UNCOUNTED = ("layer", "a frame", "the call")


def orders(seed):
    """One hand-off. Its seeds below ORDERS put an abort, an expiry and a restart in every place."""
    transport, plan = _PLANS[seed * 7919 % ORDERS]  # A prime, so that few seeds vary much.
    plan, happened, options = list(plan), [], world.choose(transport)
    prefill, decode = (Node(role, 0, block_size=4, num_blocks=6, **options) for role in _ROLES)
    tokens, calls, steps, later = list(range(6)), [], itertools.count(), []

    def strike(event):
        happened.append(event)
        clock.current.note(event)
        if event == "abort":
            for call in calls:
                call.cancel(at_once=True)
        elif event == "expiry":
            prefill.host.skew += 2 * network.TIMEOUT
        else:
            prefill.kill()
            later.append(clock.current.spawn(prefill.start, network.current.host))
        # At once, other requests want every block that may have come free.
        for node in (prefill, decode):
            others = [30 + len(happened)] * (MAX_LENGTH - _ANSWER)
            start = _prefill(node, others) if node is prefill else _decode(node, others, None)
            later.append(clock.current.spawn(start.wait, network.current.host))

    def hook(what):
        if what.startswith("Confirm arrives") and "completion" not in happened:
            happened.append("completion")
        if not what.startswith(_UNCOUNTED):
            step = next(steps)
            while plan and plan[0][0] <= step:
                strike(plan.pop(0)[1])
                clock.current.sleep(clock.current.random.choice([0, 0.6]))  # For it to take hold.

    calls.append(_prefill(prefill, tokens))
    calls.append(_decode(decode, tokens, _first(calls[0]).ticket))
    network.current.hook = hook
    _check_answer(calls[1], tokens)
    network.current.hook = lambda what: None
    if "completion" not in happened:  # It ended without KV.
        happened.append("completion")
    while plan:
        strike(plan.pop(0)[1])
    clock.current.wait(lambda: all(task.dead for task in later))
    network.current.seen[" < ".join(happened)] += 1
    _settle([prefill, decode])
    _serves_again(prefill, decode)


def ranks(seed):
    """Bare connectors: two ranks to two, and at times a rival pull.

    The owners overwrite each block once it is theirs, and may revoke or die at any moment.
    """
    random, tokens = clock.current.random, list(range(13))
    options = world.choose(TRANSPORTS[seed % len(TRANSPORTS)])

    def rank(number, interleave):
        sharding = Sharding(tp=2, dcp=2, interleave=interleave)
        layout = KVLayout.from_parts(
            "m", world.PARTS, block_size=4, sharding=sharding, rank=number % 2
        )
        where = {"listen": f"127.0.0.1:{1000 + 2 * number}", "data_port": 1001 + 2 * number}
        cache = world.Pool(layout, 2).cache
        return world.on(
            clock.Host(f"rank {number}"), lambda: world.Connector(cache, **where, **options)
        )

    def cells(connector):
        group = connector.cache.layout.groups[0]
        for row, layer in itertools.product(range(group.rows(len(tokens))), range(world.LAYERS)):
            yield (layer, row // 4, row % 4), world.kv_of(tokens[: group.token(row) + 1], layer)

    def reuse(pool):
        pool.free(0), pool.free(1)

    def lend(connector, offer):
        clock.current.sleep(random.expovariate(20))
        if not offer.done():
            for cell, value in cells(connector):
                connector.cache.pool.cells[cell] = value
            offer.advance(len(tokens))
        offer.add_done_callback(lambda _: reuse(connector.cache.pool))
        if random.random() < 0.25:
            clock.current.sleep(random.expovariate(10))
            random.choice([offer.revoke, connector.die])()

    def read(connector, readers, number):
        pull = connector.pull(ticket, tokens, [0, 1], readers=readers, rank=number)
        try:
            pull.result(random.expovariate(10) if random.random() < 0.2 else None)
            if any(connector.cache.pool.cells[cell] != value for cell, value in cells(connector)):
                raise Violation("wrong KV: a receipt was given for it")
        except QuarantinedError:
            clock.current.wait(pull.done)
        except TransferError:
            pass
        reuse(connector.cache.pool)

    sources, destinations = [rank(0, 1), rank(1, 1)], [rank(2, 2), rank(3, 2)]
    network.current.faults = random.choice([0, 0.01, 0.05])
    clock.current.stalls = random.choice([0, 0.002, 0.01])
    offers = [source.offer(tokens, [0, 1], filled=0) for source in sources]
    ticket, readers = Ticket.merge(offer.ticket for offer in offers), Readers.new(2)
    pulls = [(destinations[n], readers, n) for n in range(2)]
    if random.random() < 0.25:
        pulls[1] = destinations[1], Readers.new(2), 1
    _together(
        *(lambda at=at: lend(*at) for at in zip(sources, offers, strict=True)),
        *(lambda at=at: read(*at) for at in pulls),
    )
    _settle([*sources, *destinations])


SCENARIOS = {"cluster": cluster, "orders": orders, "ranks": ranks}
