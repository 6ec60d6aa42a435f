"""Small messages between ranks on one host go through shared memory, and keep their order."""

import pytest
import torch
import torch.distributed as dist
from crossdock.distributed import GroupError
from harness.waiting import eventually

from distributed.rank import leave

# Counts of float32 elements. The first two fit a ring, and the others go by notification, slot or ticket.
COUNTS = (0, 400, 600, 20_000)


def bytes_written():
    return dist.group.WORLD.stats()["transports"].get("shm", {}).get("bytes_written", 0)


def use_the_mailbox(first, second):
    """A rank uses a mailbox only once it has mapped that mailbox."""

    def has_used():
        first.run(dist.send, torch.zeros(1), 1)
        second.run(dist.recv, torch.zeros(1), 0)
        return first.run(bytes_written)

    assert eventually(has_used)


def message(index):
    return torch.full((COUNTS[0 if index % 11 == 0 else 1 if index % 7 else 2 + index % 2],), float(index))


def send_all(count):
    return [dist.isend(message(index), 1) for index in range(count)]


def receive_all(count):
    for index in range(count):
        tensor = torch.empty_like(expected := message(index))
        dist.recv(tensor, 0)
        assert torch.equal(tensor, expected)


def test_messages_keep_their_order_when_some_are_too_long_or_the_ring_is_full(world):
    first, second = world.form(2).processes
    use_the_mailbox(first, second)
    for _ in range(3):
        before = first.run(bytes_written)
        works = first.run(send_all, 60)
        assert eventually(lambda before=before: first.run(bytes_written) > before)
        second.run(receive_all, 60)
        assert all(work.wait() for work in works)


def test_a_message_outlives_its_senders_group(world):
    first, second = world.form(2).processes
    use_the_mailbox(first, second)
    first.run(dist.send, torch.zeros(1), 1)
    first.run(leave)
    assert second.run(dist.recv, torch.zeros(1), 0) == 0


def damage(what):
    """A mailbox of two ranks has its count of messages in its third word, and its ring from 2 KiB on."""
    mailbox = memoryview(dist.group.WORLD._membership.mailbox_region)
    words = mailbox.cast("Q")
    mailbox[2048 * (1 + words[2] % 16) :][:2] = b"\xff\xff"
    words[2] += 1 if what == "message that is too long" else 17
    tensor = torch.zeros(1)
    with pytest.raises(GroupError, match=what):
        dist.recv(tensor, 1)
    assert not tensor.any()


@pytest.mark.parametrize("what", ["wrong count", "message that is too long"])
def test_a_damaged_mailbox_fails_the_group(world, what):
    world.form(2).run(damage, what, ranks=[0])
