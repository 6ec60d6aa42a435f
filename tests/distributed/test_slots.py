"""Small tensors go through slots that the receiver lends out, and blocking calls then need no operation."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from crossdock.distributed import GroupError, Mismatch, RankLost, _shortcuts
from crossdock.distributed._messages import SLOT_BYTES, SLOTS_OF_A_KIND, InSlot, Offer, pack
from harness.waiting import eventually
from torch.multiprocessing.reductions import StorageWeakRef

from distributed.rank import (
    MEDIUM,
    all_gather_single,
    assert_same_bits,
    leave,
    noise,
    reduce_scatter_single,
    seeded,
)

FULL = SLOT_BYTES // 4  # So many float32 elements fill a slot.


def has_slots(device):
    """Whether every rank may now write to every other's slots."""
    group, tensor = dist.group.WORLD, torch.zeros(MEDIUM, device=device)
    dist.all_reduce(tensor)
    slots = group._progress.scheduler.eager.peer_slots
    others = set(range(group.size())) - {group.rank()}
    found = torch.tensor(int(all(slots.has_room(rank, tensor) for rank in others)))
    dist.all_reduce(found, dist.ReduceOp.MIN)
    return bool(found)


def with_slots(world, size, device):
    world.form(size, device)
    assert eventually(lambda: all(world.run(has_slots, device)))
    return world.processes


def bytes_read():
    return sum(each["bytes_read"] for each in dist.group.WORLD.stats()["transports"].values())


def reuse_the_slots(device):
    rank, size, before = dist.get_rank(), dist.get_world_size(), bytes_read()
    for step, count in enumerate([MEDIUM, 1, FULL // (size - 1), 1001] * 4):
        terms = [noise(10 * step + each, count) for each in range(size)]
        tensor, whole = terms[rank].to(device, copy=True), torch.empty(size * count, device=device)
        # The ranks differ in whether they take the shortcut.
        options = {"async_op": (step + rank) % 3 == 0}
        for call, arguments in ((all_gather_single, (whole, tensor)), (dist.all_reduce, (tensor,))):
            if work := call(*arguments, **options):
                work.wait()
        assert_same_bits(whole, torch.cat(terms))
        assert_same_bits(tensor, sum(terms[1:], terms[0]))
        tensor.untyped_storage().resize_(0)
    assert bytes_read() - before < 4000  # Each message reads one word, and a ticket would read a tensor.


@pytest.mark.parametrize("size", [2, 3])
def test_collectives_that_fit_a_slot_are_right_and_need_no_ticket(world, device, size):
    with_slots(world, size, device)
    world.run(reuse_the_slots, device)


def run_the_planned_calls(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype, shape in ((torch.float32, ()), (torch.bfloat16, (3, 7)), (torch.complex64, (1001,))):
        rows = [seeded(seed, (size, *shape), dtype) for seed in range(size)]
        whole = rows[rank].to(device, copy=True)
        own, gathered = whole[0].clone(), torch.empty_like(whole)
        all_gather_single(gathered.flatten(0, 1) if shape else gathered, own)
        assert_same_bits(gathered, torch.stack([each[0] for each in rows]))
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(size)], own)
        assert_same_bits(torch.stack(parts), gathered)
        dist.all_to_all_single(gathered, whole)
        assert_same_bits(gathered, torch.stack([each[rank] for each in rows]))
        reduce_scatter_single(own, whole)
        assert_same_bits(own, sum(rows)[rank])
        dist.broadcast(own, 1)
        assert_same_bits(own, sum(rows)[1])
        dist.all_reduce(whole, dist.ReduceOp.AVG if size == 2 else dist.ReduceOp.SUM)
        assert_same_bits(whole, sum(rows) / 2 if size == 2 else sum(rows))
        dist.send(whole[rank], (rank + 1) % size)
        dist.recv(own, (rank - 1) % size)
        assert_same_bits(own, whole[(rank - 1) % size].cpu())
        dist.barrier()


def run_with_patience(device):
    """Returns the kinds of plan that have made a whole call by themselves."""
    shortcuts, kinds = dist.group.WORLD._dispatcher._shortcuts, set()
    run_plan = shortcuts.run_plan

    def record(plan, *arguments):
        with mock.patch.object(shortcuts, "_run", wraps=shortcuts._run) as go_on:
            outcome = run_plan(plan, *arguments)
        if outcome is True and not go_on.called:
            kinds.add(type(plan).__name__)
        return outcome

    with (
        mock.patch.object(_shortcuts, "BLOCKING_SECONDS", 0.1),
        mock.patch.object(shortcuts, "run_plan", record),
    ):
        run_the_planned_calls(device)
    return sorted(kinds)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older torch does not say that its caller will wait")
@pytest.mark.parametrize("size", [2, 3])
def test_the_commonest_calls_are_right_when_their_plans_make_them(world, device, size):
    with_slots(world, size, device)
    # A stall sends a call another way, so the ranks repeat the calls until each plan has had its turn.
    missing = {
        "AllGather",
        "AllGatherToList",
        "AllReduce",
        "AllToAll",
        "Barrier",
        "Broadcast",
        "Receive",
        "ReduceScatter",
        "Send",
    }
    assert eventually(lambda: missing.difference_update(*world.run(run_with_patience, device)) or not missing)


def reduce_a_view_and_drop_it(device):
    whole = torch.ones(MEDIUM, device=device)
    storage = StorageWeakRef(whole.untyped_storage())
    dist.all_reduce(whole[:17])
    del whole
    assert eventually(storage.expired)


def test_a_plan_keeps_none_of_its_first_calls_tensors(world, device):
    with_slots(world, 2, device)
    world.run(reduce_a_view_and_drop_it, device)


def run_without_plans(device):
    with mock.patch.object(dist.group.WORLD._dispatcher._plans, "find", return_value=None):
        run_the_planned_calls(device)


def test_a_rank_that_uses_plans_works_with_one_that_does_not(world, device):
    first, second = with_slots(world, 2, device)
    first.send(run_the_planned_calls, device)
    second.run(run_without_plans, device)
    first.receive()


def send_more_than_fit(device):
    sent = [noise(tag, MEDIUM).to(device) for tag in range(2 * SLOTS_OF_A_KIND)]
    return [dist.isend(tensor, 1, tag=tag) for tag, tensor in enumerate(sent)]


def receive_backwards(device):
    for tag in reversed(range(2 * SLOTS_OF_A_KIND)):
        tensor = torch.empty(MEDIUM, device=device)
        dist.recv(tensor, 0, tag=tag)
        assert_same_bits(tensor, noise(tag, MEDIUM))


def test_a_slot_is_not_written_again_before_it_is_read(world, device):
    sender, receiver = with_slots(world, 2, device)
    for _ in range(3):
        works = sender.run(send_more_than_fit, device)
        assert eventually(lambda works=works: any(work.is_completed() for work in works))
        receiver.run(receive_backwards, device)
        assert all(work.wait() for work in works)


def send_and_leave(device):
    tensor = noise(0, FULL).to(device)
    dist.send(tensor, 1)
    tensor.zero_()
    leave()


def receive_full(device):
    tensor = torch.empty(FULL, device=device)
    dist.recv(tensor, 0)
    assert_same_bits(tensor, noise(0, FULL))


@pytest.mark.parametrize("target", ["cpu", None], ids=["to the host", "to its own kind"])
def test_a_tensor_in_a_slot_outlives_its_senders_group(world, device, target):
    sender, receiver = with_slots(world, 2, device)
    sender.run(send_and_leave, device)
    receiver.run(receive_full, target or device)


def reduce_ones(count, device, error, text):
    tensor = torch.ones(count, device=device)
    with pytest.raises(error, match=text):
        dist.all_reduce(tensor)
    assert tensor.unique().tolist() == [1]
    assert eventually(lambda: dist.group.WORLD.stats()["tickets"] == 0)


def test_ranks_that_disagree_on_a_tensor_in_a_slot_both_fail(world, device):
    processes = with_slots(world, 2, device)
    for rank, process in enumerate(processes):
        process.send(reduce_ones, MEDIUM + rank, device, Mismatch, "20,001 x float32")
    for process in processes:
        process.receive()


def test_a_rank_that_has_left_is_named_although_its_slots_are_known(world, device):
    first, second = with_slots(world, 2, device)
    second.run(leave)
    first.run(reduce_ones, MEDIUM, device, RankLost, "rank 1 has")


RECEIVE = "send/recv(256 x uint8, tag 0)"
WRONG = {
    "never offered": lambda _: InSlot(0, 0, RECEIVE, 256, 0),
    r"malformed: .*slot": lambda _: InSlot(0, 0, RECEIVE, 256, 2 * SLOTS_OF_A_KIND),
    r"malformed: .*nbytes": lambda _: InSlot(0, 0, RECEIVE, SLOT_BYTES + 1, 0),
    "no neighbour": lambda ticket: Offer(0, False, ticket),
    "of a wrong size": lambda ticket: Offer(1, False, ticket),
}


def receive_wrong_messages():
    for text, make in WRONG.items():
        group, tensor = dist.new_group(), torch.zeros(256, dtype=torch.uint8)
        dist.barrier()  # Both ranks have joined the new group before it fails.
        if dist.get_rank() == 0:
            message = make(group._membership.endpoint.export(torch.zeros(1)))
            group._membership.notify(0, pack(message)).wait()
            with pytest.raises(GroupError, match=text):
                dist.recv(tensor, 0, group)


def test_a_wrong_slot_or_offer_fails_the_group(world):
    world.form(2).run(receive_wrong_messages)
