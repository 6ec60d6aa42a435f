"""Groups that relay their blocks. Each rank is a thread, so that the tests need only one process."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from crossdock.distributed import GroupError, Mismatch, RankLost, RankTimeout, _routing
from crossdock.distributed._group import ProcessGroup
from harness.waiting import MAX_WAIT, eventually, pause_briefly

from distributed.rank import SMALL, assert_same_bits, noise

# With a radix of 2, a group of this size has four levels. Rank 0's neighbours are 1, 2, 4 and 8 ranks away.
SIZE, FAR = 12, 6
LARGE = 100_003  # A group that relays scatters so many float32 elements before it gathers them.
SHORT_TIMEOUT = timedelta(seconds=0.2)


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


@contextlib.contextmanager
def large_group(size=SIZE):
    store, timeout = dist.HashStore(), timedelta(seconds=MAX_WAIT)
    with mock.patch.object(_routing, "RADIX", 2):
        groups = on_each(lambda rank: ProcessGroup(store, rank, size, timeout), range(size))
        try:
            yield groups
        finally:
            on_each(ProcessGroup.shutdown, groups)


def run_collectives(device):
    def run(group):
        rank = group.rank()
        for count in (SMALL, LARGE):
            tensor = terms[rank][:count].to(device, copy=True)
            group.allreduce(tensor).wait()
            assert_same_bits(tensor, total[:count])
            tensor = terms[rank][:count].to(device, copy=True)
            group.reduce(tensor, FAR).wait()
            assert_same_bits(tensor, (total if rank == FAR else terms[rank])[:count])
            group.broadcast(tensor, FAR).wait()
            assert_same_bits(tensor, total[:count])
            part = tensor.new_empty(count // SIZE)
            group.scatter(part, list(tensor[: SIZE * len(part)].view(SIZE, len(part))), 3).wait()
            whole = tensor.new_empty(SIZE * len(part))
            group.all_gather_single(whole, part).wait()
            assert_same_bits(whole, total[: len(whole)])
        return group.stats()["peers"]

    terms = [noise(rank, LARGE) for rank in range(SIZE)]
    total = sum(terms[1:], terms[0])
    with large_group() as groups:
        assert max(on_each(run, groups)) <= len(_routing.neighbours(0, SIZE)) + 1 < SIZE


def test_collectives_are_right_and_connect_only_neighbours(world, device):
    world.form(1, device).run(run_collectives, device)


def disagree():
    def run(group):
        with pytest.raises(Mismatch):
            group.broadcast(torch.ones(SMALL), int(group.rank() == FAR)).wait()

    with large_group() as groups:
        on_each(run, groups)


def test_every_rank_learns_that_one_disagrees(world):
    world.form(1).run(disagree)


def miss_the_monitored_barrier():
    with large_group() as groups:
        on_each(ProcessGroup.monitored_barrier, groups)
        others = [group for group in groups[1:] if group.rank() != FAR]
        works = [group._post(group._calls.monitored_barrier()) for group in others]
        first = groups[0]._post(groups[0]._calls.monitored_barrier())
        # Each rank's first message must have come before the timeout is shortened.
        (operation,) = first._operations
        assert eventually(lambda: operation.pending_senders == {FAR})
        with pytest.raises(RankTimeout, match=f"Rank {FAR} failed to pass"):
            first.wait(SHORT_TIMEOUT)
        for work in works:
            with pytest.raises(RankTimeout, match=f"Rank {FAR} failed to pass"):
                work.wait()


def test_a_monitored_barrier_names_a_rank_that_is_no_neighbour(world):
    world.form(1).run(miss_the_monitored_barrier)


def receive_from_afar():
    with large_group() as groups:
        first, far, tensor = groups[0], groups[FAR], torch.zeros(LARGE)
        on_each(ProcessGroup.shutdown, [group for group in groups if group not in (first, far)])
        work = first.recv_anysource(tensor)
        pause_briefly()
        far.send(torch.ones(LARGE), 0).wait()
        assert work.wait()
        assert (work.source_rank(), tensor.sum().item()) == (FAR, LARGE)
        far.shutdown()
        with pytest.raises(RankLost):
            first.recv_anysource(tensor).wait()


def test_a_receive_from_any_rank_lasts_until_the_last_rank_has_left(world):
    world.form(1).run(receive_from_afar)


def lose_a_far_rank():
    with large_group() as groups:
        first = groups[0]
        work = first.recv_anysource(torch.zeros(1))
        assert eventually(lambda: not first._membership._ungreeted)
        groups[FAR].abort()
        with pytest.raises(GroupError, match=f"rank {FAR} (gave up|has died)"):
            work.wait()


def test_a_receive_from_any_rank_notices_the_failure_of_one_that_is_no_neighbour(world):
    world.form(1).run(lose_a_far_rank)


def overtake_on_one_rank():
    """Rank 0's callback overtakes a sum. Its neighbours call that callback in time, but one rank does not."""

    def post(group, value):
        return group.allreduce(torch.tensor([value]))

    def in_callback(_):
        posted.append(post(current.pop(), 1))

    with large_group() as groups:
        posted, current = [], []
        called = post(groups[0], 0).get_future().then(in_callback)
        current.append(groups[0])
        works = [post(groups[0], 100)]
        firsts = [post(group, 0) for group in groups[1:]]
        called.wait()
        for group, first in zip(groups[1:], firsts, strict=True):
            first.wait()
            if group.rank() == FAR:
                works.append(post(group, 100))
            else:
                current.append(group)
                first.get_future().then(in_callback)
        for work in (*works, *posted):
            with pytest.raises(GroupError, match="may disagree on their order"):
                work.wait()


def test_no_rank_gets_a_sum_of_collectives_that_the_ranks_ordered_differently(world):
    world.form(1).run(overtake_on_one_rank)
