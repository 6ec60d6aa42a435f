"""Groups that mask failures: ranks that map each other across nodes, and going on with no process group."""

import crossdock
import pytest

from ep.faults import assert_all_raise, failing_round
from ep.member import Member, Spec

# Every rank must come within this, so it is longer than the timeouts that only one wait has to outlast.
TIMEOUT = 6.0
TOPOLOGIES = {"mapped": {}, "tcp": {"transports": ("tcp",)}, "neighbours": {"nodes": (0, 0, 1)}}


def bytes_of_a_round_among_neighbours(member):
    before = member.group.stats()["proxy_bytes"]
    member.round(2, counts=[20] * 3, routing="all zero")
    member.round(3, counts=[0] * 3)  # Once this round has ended, the first has certainly been sent.
    return member.group.stats()["proxy_bytes"] - before


def test_with_masks_no_row_passes_through_the_proxy_between_ranks_that_map_each_other(job, device):
    spec = Spec(ranks=3, hidden=4096, nodes=(0, 0, 1), mask_failures=True, device=device)
    job.start(spec)
    # Every token goes to rank 0, which returns only the sums of rank 2's tokens through its proxy.
    assert [sent // (2 * spec.hidden) for sent in job.run(bytes_of_a_round_among_neighbours)] == [20, 0, 20]
    job.run(Member.every_kind_of_round, 1)
    job.run(Member.two_in_flight, 2)


def run_without(member, absent):
    member.absent = absent
    member.round(1)
    member.two_in_flight(1)
    return member.group.masked


def close_at_once(member):
    member.group._communicator.native.interrupt()
    member.group.close()


def regroup(member):
    member.group.regroup()
    return member.group.masked, member.group.stats()["nodes"]


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_the_survivors_regroup_without_the_ranks_that_have_gone(job, device, name):
    job.start(Spec(ranks=3, mask_failures=True, device=device, **TOPOLOGIES[name]))
    (_, nodes), *_ = job.run(regroup)
    # Replacing a process costs seconds, so elsewhere the rank only closes its group.
    job.processes[1].kill() if name == "mapped" else job.run(close_at_once, ranks=[1])
    assert job.run(run_without, (1,), ranks=[0, 2]) == [[1]] * 2
    assert job.run(regroup, ranks=[0, 2]) == [([1], nodes)] * 2
    job.run(run_without, (1,), ranks=[0, 2])
    # No step has found out about this departure.
    job.run(close_at_once, ranks=[2])
    assert job.run(regroup, ranks=[0]) == [([1, 2], nodes)]
    job.run(run_without, (1, 2), ranks=[0])


def mask(member, rank):
    member.group._communicator.set_mask(rank, True)


def test_a_rank_that_was_left_out_gets_errors_until_all_regroup(job, device):
    job.start(Spec(ranks=3, mask_failures=True, timeout=TIMEOUT, device=device, transports=("tcp",)))
    job.run(mask, 1, ranks=[0, 2])
    job.run(run_without, (1,), ranks=[0, 2])
    assert [masked for masked, _ in job.run(regroup, ranks=[0, 2])] == [[1]] * 2

    assert_all_raise(job.try_run(failing_round, ranks=[1]), crossdock.Timeout, "rank 1 was too slow")
    job.run(run_without, (1,), ranks=[0, 2])
    assert [masked for masked, _ in job.run(regroup)] == [[]] * 3
    job.run(run_without, ())


def test_a_rank_that_regroups_alone_gets_an_error_and_stays_in_its_group(job):
    job.start(Spec(mask_failures=True, timeout=TIMEOUT))
    assert_all_raise(job.try_run(regroup, ranks=[0]), crossdock.Timeout, "rank 1 is alive and not masked")
    assert job.run(run_without, ()) == [[]] * 2
    # The messages of the failed attempt are still in rank 1's queue.
    assert job.run(regroup) == [([], [0, 0])] * 2
