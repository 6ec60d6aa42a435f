"""A worker beside the rest of an application: its traffic, signals, notifications and garbage."""

import contextlib
import gc
import signal
import threading
import weakref

import crossdock
import numpy as np
import pytest
from crossdock import kv
from harness.routes import MAPPED, on_route
from harness.waiting import MAX_WAIT, eventually

from kv.rank import Rank, Shape, connect, outcome

BLOCKS = kv.Blocks([3, 9, 4])


def receive_more_until_ended(rank, handoff):
    for index in range(1 << 20):
        if handoff.done():
            return handoff.error
        rank.other.receive(str(index), BLOCKS).abort()
    return None


@on_route(MAPPED)
def test_new_hand_offs_dont_hide_a_death_from_old_ones(process_pair):
    sender, receiver = process_pair()
    waiting = receiver.other.receive("r", BLOCKS, lease=1e6)
    sender.process.kill()
    assert isinstance(receiver.process.run(receive_more_until_ended, receiver, waiting), crossdock.PeerLost)


def hand_off_under_interrupts(sender, receiver):
    """A timer interrupts the calls at varying points. Its handler aborts hand-offs and raises."""
    started = []

    def interrupt(*_):
        for handoff in started[-2:]:
            handoff.abort()
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    for index in range(300):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + index % 100))
            started.append(receiver.other.receive(str(index), BLOCKS, lease=1))
            started.append(
                sender.other.send(str(index), BLOCKS, stream=True, lease=1, checksum=index % 3 == 0)
            )
            started[-1].ready()
            outcome(started[-2])
            signal.setitimer(signal.ITIMER_REAL, 0)
    return eventually(lambda: all(handoff.done() for handoff in started))


@on_route(MAPPED)
def test_ctrl_c_and_signal_handlers_break_nothing(cluster):
    first = cluster.holder()
    sender, receiver = (
        node.run(Rank, node, Shape()) for node in (first, cluster.owner(process=first.process))
    )
    connect([sender], [receiver])
    assert first.run(hand_off_under_interrupts, sender, receiver)
    assert eventually(lambda: sender.tickets() == receiver.tickets() == 0)
    sender.other.send("last", BLOCKS)
    receiver.other.receive("last", BLOCKS).wait(MAX_WAIT)


def test_the_application_gets_its_own_notifications_and_no_others(local_rank):
    sender, receiver = local_rank(), local_rank()
    connect([sender], [receiver])
    received = []
    listener = threading.Thread(target=lambda: received.extend(receiver.endpoint.notifications(MAX_WAIT)))
    listener.start()
    for request in "abcdef":
        sender.other.send(request, BLOCKS)
        receiver.other.receive(request, BLOCKS).wait(MAX_WAIT)
    sender.endpoint.notify(sender.endpoint.open(receiver.endpoint.export({})).peer, b"\0mine")
    listener.join()
    assert [notification.payload for notification in received] == [b"\0mine"]


def test_a_failure_keeps_nothing_of_its_caller_alive(local_rank):
    receiver = local_rank()
    receiver.connect(local_rank().worker.manifest)

    def fail():
        local = np.zeros(1)
        with contextlib.suppress(crossdock.Timeout):
            receiver.other.receive("r", BLOCKS).wait(0)
        return weakref.ref(local)

    assert fail()() is None


def test_a_dropped_worker_finishes_its_hand_offs_and_then_stops(endpoint, local_rank):
    receiver, sender = local_rank(), Rank(endpoint, Shape())
    connect([sender], [receiver])
    sender.fill("r", BLOCKS)
    sender.other.send("r", BLOCKS)
    del sender
    gc.collect()
    receiver.other.receive("r", BLOCKS).wait(MAX_WAIT)
    receiver.expect("r", BLOCKS)
    assert receiver.matches()
    assert eventually(lambda: endpoint.stats()["regions"] == endpoint.stats()["tickets"] == 0)


def test_messages_dont_pile_up_for_a_closed_worker(local_rank):
    sender, receiver = local_rank(), local_rank()
    connect([sender], [receiver])
    receiver.close()
    for index in range(50):
        assert isinstance(outcome(sender.other.send(str(index), BLOCKS)), crossdock.PeerLost)
    assert receiver.endpoint.stats()["queued_notifications"] < 10


@pytest.mark.parametrize("mode", ["push", "pull"])
def test_a_request_may_have_more_blocks_than_a_span(endpoint, mode):
    rng = np.random.default_rng(0)
    source = rng.integers(0, 256, (64, 70_000, 2), np.uint8)
    target, table = np.zeros_like(source), rng.permutation(70_000)
    with (
        kv.Worker(endpoint, kv.Cache(source, "block dim", model="m")) as sender,
        kv.Worker(endpoint, kv.Cache(target, "block dim", model="m")) as receiver,
    ):
        sent = sender.connect(receiver.manifest).send("r", kv.Blocks(table), mode=mode, stream=True)
        sent.ready(range(10, 20))
        sent.ready()
        receiver.connect(sender.manifest).receive("r", kv.Blocks(table[::-1])).wait(MAX_WAIT)
    assert np.array_equal(target[:, table[::-1]], source[:, table])
