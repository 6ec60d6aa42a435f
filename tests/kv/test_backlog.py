"""A hand-off that waits, or is slow to stop, costs the others nothing."""

import threading
from collections import Counter

import crossdock
import numpy as np
import pytest
from crossdock import kv
from harness.routes import MAPPED, TCP, on_routes
from harness.waiting import MAX_WAIT, eventually, pause_briefly

from kv.rank import connect, outcome

BLOCKS = kv.Blocks([3])


@pytest.fixture
def steps():
    """Counts, by request, the calls of a hand-off's methods on the event loops of workers made later."""
    counts = Counter()

    def count(frame, event, _):
        if event == "call" and isinstance(owner := frame.f_locals.get("self"), kv._state.HandOffState):
            counts[owner.request] += 1

    threading.setprofile(count)
    yield counts
    threading.setprofile(None)


def test_nothing_looks_at_a_hand_off_while_it_waits(local_rank, steps):
    sender, receiver = local_rank(), local_rank()
    connect([sender], [receiver])
    waiting = [sender.other.send(f"send {index}", BLOCKS) for index in range(100)]
    waiting += [receiver.other.receive(f"receive {index}", BLOCKS) for index in range(100)]

    def hand_off(mode):
        sent = sender.other.send(mode, BLOCKS, mode=mode)
        receiver.other.receive(mode, BLOCKS).wait(MAX_WAIT)
        sent.wait(MAX_WAIT)

    hand_off("push")
    pending = sender.worker._loop.messenger.pending
    assert eventually(lambda: not pending._added and not pending._watched)
    pause_briefly()
    steps.clear()
    heartbeats = sender.endpoint.stats()["transfers"]["started"]
    assert eventually(lambda: sender.endpoint.stats()["transfers"]["started"] > heartbeats)
    hand_off("pull")
    waiting[0].abort()
    assert set(steps) == {"pull", "send 0"}


def test_hand_offs_share_a_heartbeat_even_through_separate_connects(local_rank):
    sender, receiver = local_rank(), local_rank()
    waiting = [receiver.connect(sender.worker.manifest).receive(str(index), BLOCKS) for index in range(100)]
    assert eventually(lambda: len(receiver.worker._loop._states) == 100)
    assert len(receiver.worker._loop._heartbeats._watched) == 1
    sender.close()
    assert all(isinstance(outcome(handoff), crossdock.PeerLost) for handoff in waiting)


def test_the_leases_of_ended_hand_offs_dont_pile_up(local_rank):
    receiver = local_rank()
    receiver.connect(local_rank().worker.manifest)
    oldest = receiver.other.receive("oldest", BLOCKS, lease=1e6)
    for index in range(500):
        receiver.other.receive(str(index), BLOCKS, lease=1e7).abort()
    assert len(receiver.worker._loop._leases._heap) < 100
    assert not oldest.done()


class SlowToStop:
    """A real transfer that can't end until the test lets it, as on an RDMA link that is paused."""

    def __init__(self, transfer):
        self._transfer = transfer
        self.may_stop = threading.Event()

    def __getattr__(self, name):
        return getattr(self._transfer, name)

    def cancel(self, *, wait=True):
        return self.may_stop.wait(MAX_WAIT if wait else 0)

    def done(self):
        return self.may_stop.is_set()


def test_an_abort_whose_transfer_is_slow_to_stop_holds_up_no_other_hand_off(local_rank):
    sender, receiver = local_rank(), local_rank()
    connect([sender], [receiver])
    sent = sender.other.send("slow", BLOCKS, stream=True)
    receiver.other.receive("slow", BLOCKS)
    sent.ready(0)
    transfers = sent._state.sessions[0].transfers
    assert eventually(lambda: transfers)
    slow = transfers[0] = SlowToStop(transfers[0])
    aborting = threading.Thread(target=sent.abort)
    aborting.start()
    assert eventually(lambda: sent._state.error)

    sender.other.send("other", BLOCKS)
    receiver.other.receive("other", BLOCKS).wait(MAX_WAIT / 2)
    assert not sent.done()
    slow.may_stop.set()
    sender.worker._loop.submit(sent._state.end_if_safe)
    aborting.join()
    assert isinstance(sent.error, kv.Aborted)


def test_the_endpoints_close_raises_the_applications_errors_and_none_of_a_workers(local_rank):
    sender, receiver = local_rank(), local_rank()
    connect([sender], [receiver])
    sender.other.send("r", BLOCKS, stream=True)
    received = receiver.other.receive("r", BLOCKS)
    assert eventually(receiver.tickets)
    revoked = sender.endpoint.export(np.zeros(8))
    sender.endpoint.revoke(revoked)
    receiver.endpoint.write(np.zeros(8), receiver.endpoint.open(revoked))
    with pytest.raises(crossdock.AccessDenied, match="write to"):
        receiver.endpoint.close()
    assert outcome(received) is not None
    sender.close()
    sender.endpoint.close()


@on_routes(lambda route: route is TCP)
def test_messages_that_timed_out_are_not_raised_by_the_endpoints_close(process_pair):
    sender, receiver = process_pair(timeout=0.3)
    with receiver.process.frozen():
        sender.other.send("r", BLOCKS).abort()
        assert eventually(lambda: sender.endpoint.stats()["transfers"]["active"] == 0)
        pause_briefly()
        assert sender.process.run(close_and_count_transfers, sender) == 0


def close_and_count_transfers(rank):
    rank.worker.close()
    active = rank.endpoint.stats()["transfers"]["active"]
    rank.endpoint.close()
    return active


@on_routes(lambda route: route in (MAPPED, TCP))
@pytest.mark.parametrize("failure", ["freeze", "kill"])
def test_closing_beside_a_lost_peer_leaves_no_transfer_and_raises_nothing(process_pair, failure):
    sender, receiver = process_pair(timeout=1000)
    sent = sender.other.send("streamed", BLOCKS, stream=True)
    receiver.other.receive("streamed", BLOCKS)
    sent.ready(0)
    assert eventually(sender.has_moved_data)
    getattr(receiver.process, failure)()
    sent.ready()
    handoffs = [sent, sender.other.send("offered", BLOCKS), sender.other.receive("awaited", BLOCKS)]
    assert sender.process.run(close_and_count_transfers, sender) == 0
    assert all(handoff.error for handoff in handoffs)
    if failure == "freeze":
        receiver.process.thaw()
