"""Native code runs the rounds of large calls, and hands a round to the scheduler wherever it has to stop."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from crossdock import _native
from crossdock.distributed import Mismatch, RankLost, _ticket_exchange
from harness.waiting import eventually

from distributed.rank import LARGE, all_gather_single, assert_same_bits, leave, noise


def run_large_calls(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    terms = [noise(each, size * LARGE) for each in range(size)]
    tensor, whole = terms[rank].to(device, copy=True), torch.empty(size * LARGE, device=device)
    all_gather_single(whole, own := tensor[:LARGE].clone())
    assert_same_bits(whole, torch.cat([term[:LARGE] for term in terms]))
    dist.broadcast(own, 1)
    assert_same_bits(own, terms[1][:LARGE])
    dist.all_reduce(tensor, async_op=True).wait()
    assert_same_bits(tensor, sum(terms[1:], terms[0]))
    if rank == 0:
        dist.send(own.neg_(), 1)
    elif rank == 1:
        assert dist.recv(own, 0) == 0
        assert_same_bits(own, -terms[1][:LARGE])
    for each in (tensor, whole, own):
        each.untyped_storage().resize_(0)  # No ticket holds the tensor any more.


def run_and_record(device, patience):
    """Returns how far native code got in each round: whether it has read, and how many `Ack`s it took."""
    outcomes, finish = [], _native.TicketExchange.finish

    def record(exchange, _):
        outcomes.append(finish(exchange, patience))
        return outcomes[-1]

    with mock.patch.object(_native.TicketExchange, "finish", record):
        run_large_calls(device)
    return outcomes


@pytest.mark.parametrize("size", [2, 3])
def test_native_code_runs_whole_rounds_if_no_rank_is_late(world, device, size):
    world.form(size, device)
    # A stall sends a round another way, so the ranks repeat the calls until each has finished one.
    missing = set(range(size))

    def all_have_finished_a_round():
        for rank, outcomes in enumerate(world.run(run_and_record, device, 0.2)):
            if (True, size - 1) in outcomes:
                missing.discard(rank)
        return not missing

    assert eventually(all_have_finished_a_round)


# An impatient rank hands most rounds over, and a rank with limits of zero never begins one natively.
ZEROED = {"native": [], "impatient": ["_PATIENCE_SECONDS"], "python": ["_MOST_HOST_BYTES", "_MOST_GPU_BYTES"]}


def run_in_a_way(device, ways):
    with contextlib.ExitStack() as patches:
        for setting in ZEROED[ways[dist.get_rank()]]:
            patches.enter_context(mock.patch.object(_ticket_exchange, setting, 0))
        for _ in range(2):
            run_large_calls(device)


def test_the_ranks_need_not_agree_on_who_runs_a_round_natively(world, device):
    world.form(2, device)
    for ways in (("native", "python"), ("python", "impatient"), ("impatient", "native")):
        world.run(run_in_a_way, device, ways)


def fail_to_broadcast(count, device, error, text):
    tensor = torch.full((count,), float(dist.get_rank()), device=device)
    with pytest.raises(error, match=text):
        dist.broadcast(tensor, 0)
    assert tensor.unique().tolist() == [dist.get_rank()]
    assert eventually(lambda: dist.group.WORLD.stats()["tickets"] == 0)


def test_ranks_that_disagree_on_a_large_tensor_both_fail(world, device):
    world.form(2, device).run(run_large_calls, device)
    for rank, process in enumerate(world.processes):
        process.send(fail_to_broadcast, LARGE + rank, device, Mismatch, f"{LARGE + 1:,} x float32")
    for process in world.processes:
        process.receive()


def test_a_large_call_names_a_rank_that_has_left(world, device):
    world.form(2, device).run(run_large_calls, device)
    first, second = world.processes
    second.run(leave)
    first.run(fail_to_broadcast, LARGE, device, RankLost, "rank 1 has")
