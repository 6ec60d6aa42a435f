"""What a server's loop needs of a worker: its ended hand-offs, the liveness of its peers, and sleep."""

import gc
import threading
import weakref

import crossdock
import pytest
from crossdock import kv
from harness.routes import MAPPED, TCP, on_route
from harness.waiting import MAX_WAIT, eventually

from kv.conftest import (
    BLOCKS,
    blocks_in_use,
    device_of,
    in_both_modes,
    is_caught_in_mid_copy,
    large_receives,
    on_some_routes,
)
from kv.rank import Pool, Rank, Shape, connect, outcome, remote_outcome


@pytest.fixture
def keeping_worker(endpoint):
    with kv.Worker(endpoint, Pool("kv", Shape(), endpoint, "cpu").cache, keep_finished=True) as worker:
        yield worker


def test_finished_returns_each_ended_hand_off_once(keeping_worker):
    worker, itself = keeping_worker, keeping_worker.connect(keeping_worker.manifest)
    waiting = worker.offer("waiting", BLOCKS, lease=1e6)
    assert worker.finished() == worker.finished(0.01) == []
    for index in range(50):  # The worker keeps the handles that the caller drops.
        worker.offer(str(index), BLOCKS)
        itself.claim(str(index), kv.Blocks([0, 1, 2], 10))
    worker.offer("aborted", BLOCKS).abort(wait=False)
    worker.offer("waiting", BLOCKS)
    ended = []
    while len(ended) < 102:
        ended += (found := worker.finished(MAX_WAIT))
        assert found
        assert all(handoff.done() for handoff in found)
    assert len(set(ended)) == 102
    assert sorted(handoff.request for handoff in ended if handoff.error) == ["aborted", "waiting"]
    waiting.abort()
    assert worker.finished() == [waiting]


def test_a_callback_comes_once_the_hand_off_has_ended_and_its_error_harms_nothing(keeping_worker, caplog):
    worker, seen = keeping_worker, []
    offer = worker.offer("r", BLOCKS, lease=1e6)
    offer.add_done_callback(lambda _: 1 / 0)
    offer.add_done_callback(
        lambda handoff: seen.append((handoff, handoff.done(), handoff.wait(), handoff.nbytes))
    )
    assert not seen
    claim = worker.connect(worker.manifest).claim("r", kv.Blocks([0, 1, 2], 10))
    claim.wait()
    assert eventually(lambda: seen)
    claim.add_done_callback(seen.append)
    assert seen == [(offer, True, None, claim.nbytes), claim]
    assert "ZeroDivisionError" in caplog.text
    worker.offer("later", BLOCKS).abort()


def test_finished_wakes_a_thread_that_waits(keeping_worker):
    ended = []
    thread = threading.Thread(target=lambda: ended.extend(keeping_worker.finished(None)), daemon=True)
    thread.start()
    sent = keeping_worker.offer("r", BLOCKS, lease=0.01)
    thread.join(MAX_WAIT)
    assert ended == [sent]


def test_a_worker_keeps_no_hand_off_unless_asked(local_rank):
    worker = local_rank().worker
    sent = worker.offer("r", BLOCKS)
    sent.abort()
    state = weakref.ref(sent._state)
    del sent
    assert eventually(lambda: state() is None)
    with pytest.raises(ValueError, match="keep_finished"):
        worker.finished()


def error_of(counterpart):
    return counterpart.error


@on_route(TCP)
def test_a_watched_counterpart_shows_a_freeze_a_recovery_and_a_death(process_pair):
    sender, receiver = process_pair(timeout=0.5)
    watched = receiver.worker.connect(sender.worker.manifest, watch=True)

    def shows(kind):
        return eventually(lambda: isinstance(receiver.process.run(error_of, watched), kind))

    with sender.process.frozen():
        assert shows(crossdock.Timeout)
    assert shows(type(None))
    sender.process.kill()
    assert shows(crossdock.PeerLost)


def test_a_closed_counterpart_ends_only_its_own_hand_offs_and_leaves_nothing(local_rank):
    receiver, senders = local_rank(), [local_rank(), local_rank()]
    closed, kept = (receiver.worker.connect(rank.worker.manifest, watch=True) for rank in senders)
    received = [counterpart.claim("r", BLOCKS, lease=1e6) for counterpart in (closed, kept)]
    remote = weakref.ref(closed._remotes[0])
    closed.close()
    assert isinstance(outcome(received.pop(0)), crossdock.Cancelled)
    with pytest.raises(ValueError, match="counterpart is closed"):
        closed.claim("later", BLOCKS)
    senders[1].worker.offer("r", BLOCKS)
    received[0].wait(MAX_WAIT)
    assert eventually(lambda: remote() is None)
    senders[1].close()
    assert eventually(lambda: isinstance(kept.error, crossdock.PeerLost))


def sleep_and_free(rank):
    """Returns whether the memory has been freed."""
    rank.worker.sleep()
    memory = weakref.ref(rank.pools.pop("kv").memory[0][0])
    gc.collect()
    return memory() is None


def wake(rank, shape, device):
    rank.pools["kv"] = Pool("kv", shape, rank.endpoint, device)
    rank.worker.wake(rank.pools["kv"].cache)


@on_some_routes
@in_both_modes
def test_a_sleeping_worker_holds_no_memory_and_wakes_with_other_memory(cluster, mode):
    nodes = cluster.holder(), cluster.owner()
    shapes = Shape(), Shape(axes="block head kv token dim")
    ranks = sender, receiver = [
        node.run(Rank, node, shape, device_of(node)) for node, shape in zip(nodes, shapes, strict=True)
    ]
    connect([sender], [receiver])
    for name, node, rank, shape in zip("ab", nodes, ranks, shapes, strict=True):
        sent = sender.worker.offer(name, BLOCKS, mode=mode, stream=True, lease=1e6)
        received = receiver.other.claim(name, BLOCKS, lease=1e6)
        sent.ready(0)
        assert eventually(lambda: sender.tickets() + receiver.tickets())
        assert node.run(sleep_and_free, rank)
        assert remote_outcome(sent) is not None
        assert remote_outcome(received) is not None
        assert rank.tickets() == 0
        with pytest.raises(ValueError, match="asleep"):
            rank.worker.offer("refused", BLOCKS)
        if rank is sender:
            assert isinstance(remote_outcome(receiver.other.claim("asleep", BLOCKS, lease=1e6)), kv.Gone)
        else:
            assert isinstance(remote_outcome(sender.other.send("asleep", BLOCKS, lease=1e6)), kv.Aborted)

        node.run(wake, rank, shape, device_of(node))
        sender.fill(name * 2, BLOCKS)
        sender.worker.offer(name * 2, BLOCKS, mode=mode)
        assert remote_outcome(receiver.other.claim(name * 2, BLOCKS)) is None
        receiver.expect(name * 2, BLOCKS)
        assert receiver.matches()


def test_a_worker_wakes_only_from_sleep_and_only_with_its_layout(local_rank):
    rank = local_rank()
    cache, regions = rank.pools["kv"].cache, rank.endpoint.stats()["regions"]
    with pytest.raises(ValueError, match="not asleep"):
        rank.worker.wake(cache)
    rank.worker.sleep()
    rank.worker.sleep()
    assert rank.endpoint.stats()["regions"] == regions - 3
    with pytest.raises(kv.Mismatch, match="not laid out as before"):
        rank.worker.wake(Pool("kv", Shape(block_tokens=8), rank.endpoint, "cpu").cache)
    rank.close()
    with pytest.raises(ValueError, match="closed"):
        rank.worker.wake(cache)


@on_route(MAPPED)
def test_a_sleep_that_cant_be_fenced_says_so_and_can_be_repeated(process_pair):
    for sender, receiver, received in large_receives(process_pair, timeout=0.5):
        with sender.process.frozen():
            if not is_caught_in_mid_copy(received):
                continue
            assert blocks_in_use(receiver.worker.sleep)
        assert eventually(received.done)
        assert eventually(lambda receiver=receiver: not blocks_in_use(receiver.worker.sleep))
        assert receiver.tickets() == 0
        return
