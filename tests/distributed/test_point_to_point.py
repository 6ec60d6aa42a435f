"""Sends and receives: matching, progress and flow control."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from crossdock.distributed import _eager
from harness.waiting import eventually, pause_briefly

from distributed.rank import LARGE, SMALL, assert_same_bits, gloo, noise


def send_around_a_ring(device):
    rank = dist.get_rank()
    for count in (0, SMALL, LARGE):
        for step in (1, 0):  # With a step of 0, each rank sends to itself.
            received = torch.zeros(count, 2, device=device)
            batch = [
                dist.P2POp(dist.isend, noise(rank, 2 * count).to(device)[::2], (rank + step) % 3),
                dist.P2POp(dist.irecv, received[:, 1], (rank - step) % 3),
            ]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            assert_same_bits(received[:, 1], noise((rank - step) % 3, 2 * count)[::2])
            assert not received[:, 0].any()


def test_a_batch_sends_around_a_ring(world, device):
    world.form(3, device).run(send_around_a_ring, device)


def use_tags(group, device):
    messages = list(enumerate([(7, SMALL), (3, LARGE), (7, LARGE), (0, SMALL), (7, SMALL)]))
    if dist.get_rank() == 0:
        works = [dist.isend(noise(seed, n).to(device), 1, group, tag) for seed, (tag, n) in messages]
        dist.barrier(group)
        for work in works:
            work.wait()
        return []
    dist.barrier(group)
    received = []
    for _, (tag, count) in sorted(messages, key=lambda message: message[1][0]):
        received.append(torch.empty(count, device=device))
        dist.recv(received[-1], 0, group, tag)
    return received


def compare_tags(device):
    for pair in zip(use_tags(None, device), use_tags(gloo(), "cpu"), strict=True):
        assert_same_bits(*pair)


def test_messages_match_by_tag_and_then_in_order_as_gloos_do(world, device):
    world.form(2, device).run(compare_tags, device)


def send_with_odd_tags():
    group = dist.group.WORLD
    for sent, received in ((True, 1), (-(2**63), -(2**63)), (2**63 - 1, 2**63 - 1)):
        tensor = torch.zeros(1)
        group.send(torch.ones(1), 0, sent).wait()
        group.recv(tensor, 0, received).wait()
        assert tensor.item() == 1


def test_a_tag_may_be_any_64_bit_integer_or_a_bool(world):
    world.form(1).run(send_with_odd_tags)


def collect_from_any(device):
    group = dist.new_group([1, 2])
    rank = dist.get_rank()
    for count in (SMALL, LARGE):
        tensor = noise(rank, count).to(device if rank < 2 else "cpu")
        if rank == 0:
            sources = set()
            for _ in range(2):
                sources.add(source := dist.recv(tensor, tag=count))
                assert_same_bits(tensor, noise(source, count))
            assert sources == {1, 2}
            continue
        dist.send(tensor, 0, tag=count)
        if rank == 1:
            dist.send(tensor, 2, group)
        else:
            assert dist.recv(tensor, group=group) == 1
            assert_same_bits(tensor, noise(1, count))


def test_a_receive_from_any_rank_says_which(world, device):
    world.form(3, device).run(collect_from_any, device)


def post_receive():
    tensor = torch.zeros(LARGE)
    return tensor, dist.irecv(tensor, 0)


def test_a_receive_advances_without_a_wait(world):
    sender, receiver = world.form(2).processes
    tensor, work = receiver.run(post_receive)
    assert not work.is_completed()
    sender.run(dist.send, torch.ones(LARGE), 1)
    assert eventually(work.is_completed)
    assert tensor.sum().item() == LARGE


FLOOD = 400  # So many messages of 64 KiB are more than an endpoint would queue.


def flood():
    return [dist.isend(torch.full((16384,), float(index)), 1) for index in range(FLOOD)]


def drain():
    tensor = torch.empty(16384)
    for index in range(FLOOD):
        dist.recv(tensor, 0)
        assert tensor[0] == tensor[-1] == index


def test_a_sender_may_run_far_ahead_of_its_receiver(world):
    sender, receiver = world.form(2).processes
    for _ in range(2):
        works = sender.run(flood)
        assert eventually(works[0].is_completed)
        assert not works[-1].is_completed()
        receiver.run(drain)
        assert works[-1].wait()


def send_without_operations(count):
    """Returns how many of the calls needed an operation."""
    scheduler, tensor = dist.group.WORLD._progress.scheduler, torch.zeros(count)
    with mock.patch.object(scheduler, "add", wraps=scheduler.add) as add:
        for value in range(100):
            if dist.get_rank() == 0:
                dist.send(tensor.fill_(value), 1)
            else:
                dist.recv(tensor, 0)
                assert tensor.eq(value).all()
    return add.call_count


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 wraps each method, which hides its caller")
def test_a_blocking_receive_of_a_message_that_has_come_needs_no_operation(world):
    sender, receiver = world.form(2).processes
    for _ in range(3):  # The sender would block if the receiver did not return its credit.
        sender.run(send_without_operations, 6000)
        assert receiver.run(send_without_operations, 6000) == 0


def set_window(nbytes):
    _eager._WINDOW_BYTES = nbytes


@pytest.fixture
def small_window(world):
    """Two ranks, each with its handle of a group whose flow-control window holds 8 empty messages."""
    world.form(2).run(set_window, 2048)
    yield zip(world.processes, world.run(dist.new_group), strict=True)
    world.run(set_window, _eager._WINDOW_BYTES)


def send_many(group, count):
    works = [dist.isend(torch.full((count,), float(index)), 1, group) for index in range(40)]
    # A send with another tag may begin before these do, and so take some of the window.
    assert eventually(lambda: len(group._progress.scheduler._rendezvous._unsent[1]) > 8)
    return [*works, dist.isend(torch.zeros(0), 1, group, tag=1)]


def queued_notifications(group):
    return group.stats()["queued_notifications"]


def receive_the_last_first(group, count):
    dist.recv(torch.zeros(0), 0, group, tag=1)
    tensor = torch.empty(count)
    for index in range(40):
        dist.recv(tensor, 0, group)
        assert tensor.eq(index).all()


@pytest.mark.parametrize("count", [0, SMALL, LARGE])
def test_sends_of_any_size_wait_in_order_for_room_at_an_idle_receiver(small_window, count):
    (sender, ours), (receiver, theirs) = small_window
    works = sender.run(send_many, ours, count)
    pause_briefly()
    assert receiver.run(queued_notifications, theirs) <= 20
    assert not works[-1].is_completed()
    receiver.run(receive_the_last_first, theirs, count)
    assert all(work.wait() for work in works)
