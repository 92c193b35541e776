import pytest

from kvtransfer.keys import Prompt
from kvtransfer_services.router.fleet.index import Chains
from kvtransfer_services.router.fleet.worker import WorkerState
from kvtransfer_services.router.scheduling.policy import (
    POLICIES,
    Balancer,
    Candidate,
    cache_aware,
    choose,
    least_load,
)

IDLE = Candidate(requests=0, backlog=0, cached=0, rested=1)


@pytest.mark.parametrize("policy", POLICIES.values())
def test_ties_rotate(policy):
    workers, balancer = [WorkerState() for _ in range(3)], Balancer(policy)
    picks = [balancer.pick(workers, Chains(Prompt([7] * n)), n).worker for n in range(1, 7)]
    assert picks == workers * 2


@pytest.mark.parametrize(("backlog", "winner"), [(0, 1), (20_000, 1), (60_000, 0)])
def test_a_cached_prompt_is_worth_a_wait_longer_than_its_computing_but_not_any(backlog, winner):
    holder = IDLE._replace(backlog=backlog, cached=10_000)
    assert choose(cache_aware, [IDLE, holder], 10_000) == winner


def test_new_work_goes_to_the_worker_that_has_done_less():
    assert choose(cache_aware, [IDLE._replace(excess=0.1, rested=2), IDLE], 10_000) == 1


def test_least_load_ignores_the_cache():
    assert choose(least_load, [IDLE._replace(requests=1, cached=10_000), IDLE], 10_000) == 1


def test_a_stored_prefix_counts_for_the_workers_that_can_load_it():
    prompt, balancer = Prompt([7] * 1000), Balancer(cache_aware)
    without, linked, holder = (
        WorkerState(),
        WorkerState(uses_store=True),
        WorkerState(uses_store=True),
    )
    chains, stored = Chains(prompt), {without.space: 768}
    pick = balancer.pick([without, linked], chains, 1000, stored)
    assert (pick.worker, pick.cached) == (linked, 768)
    holder.index.update(chains[holder.space].keys[:768])
    linked.chosen_at = holder.chosen_at = balancer.choices
    assert balancer.pick([linked, holder], chains, 1000, stored).worker is holder
    holder.backlog = 1000  # Far less than recomputing would cost.
    assert balancer.pick([linked, holder], chains, 1000, stored).worker is linked
