"""A batch above `max_tokens` gives the same rows and sums as one that fits."""

import crossdock
import pytest

from ep.faults import assert_all_raise
from ep.member import Member, Spec


def keep_two_in_flight(member):
    pair = [member.batches(seed, counts) for seed, counts in enumerate([[11, 3, 0], [2, 5, 17]])]
    inputs = [[tensor.clone() for tensor in batches[member.rank].to(member.spec.device)] for batches in pair]
    dispatches = [member.group.dispatch(*tensors, wait=False) for tensors in inputs]
    for tensors in inputs:
        for tensor in tensors:
            tensor.zero_()  # The tokens count as sent, so this must not matter.
    combines = [
        member.group.combine(member.compute(pending.wait()), pending.wait(), wait=False)
        for pending in dispatches
    ]
    for batches, dispatch, combine in zip(pair, dispatches, combines, strict=True):
        member.check_sums(batches, combine.wait())
        member.check_rows(batches, dispatch.wait(), True)


@pytest.mark.parametrize(
    "options",
    [
        {"fp8": True, "align": 4},
        {"expand": False, "nodes": (0, 1, 0)},
        {"max_tokens": 1, "top_k": 1, "hidden": 1, "mask_failures": True},
    ],
    ids=["fp8", "by rank", "narrow"],
)
def test_a_batch_above_max_tokens_travels_in_rounds(job, device, options):
    job.start(Spec(**{"ranks": 3, "max_tokens": 5, "device": device} | options))
    job.run(Member.round, 1, counts=[23, 5, 0])
    job.run(Member.round, 2, counts=[6, 10, 11], routing="repeats", in_place=True)
    job.run(Member.round, 3, counts=[0, 0, 7], routing="one expert", each={1: {"wait": False}})
    job.run(keep_two_in_flight)
    job.run(Member.round, 4)


def send_a_large_batch_to_a_rank_that_is_not_exact(member):
    routed = member.dispatch(member.batches(1, [30, 5]), exact=member.rank == 0)
    assert member.group.combine(member.compute(routed), routed).isnan().all()
    member.group.check()


def test_a_rank_that_cannot_learn_of_the_rounds_fails_the_group(job, device):
    job.start(Spec(device=device))
    assert_all_raise(job.try_run(send_a_large_batch_to_a_rank_that_is_not_exact), crossdock.Error, "rank ")


def wait_in_an_order_of_its_own(member):
    pending = [member.dispatch(member.batches(seed, [30, 30]), wait=False) for seed in (1, 2)]
    pending[member.rank].wait()
    member.group.check()


def test_the_rounds_of_two_batches_are_never_mixed(job, device):
    job.start(Spec(device=device))
    assert_all_raise(job.try_run(wait_in_an_order_of_its_own), crossdock.Error, "rank ")
