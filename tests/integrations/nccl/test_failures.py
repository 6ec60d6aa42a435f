"""Aborts, exits, and ranks that are dead, frozen or cut off end in an error, and in no late byte."""

import os
import time

import pytest
from harness.memory import MIB, RandomBytes, difference
from harness.waiting import eventually, pause_briefly

from integrations.nccl.job import PLUGIN, connect, exchange, ring
from integrations.nccl.library import Failure, Result

# A timeout holds for the whole process, so the set-up on a busy machine must fit in it too.
SHORT_TIMEOUT = 6


def assert_remote_errors(outcomes, text):
    for outcome in outcomes:
        assert isinstance(outcome, Failure), outcome
        assert outcome.args[0] is Result.REMOTE_ERROR, outcome
        assert text in outcome.args[1]


def has_delivered_all(rank):
    return eventually(lambda: rank.stats()[0]["transfers"]["active"] == 0)


def test_an_abort_ends_the_other_ranks_sends_and_receives(ranks):
    survivor, aborter = ranks
    ours, theirs = ring(ranks, 1)
    requests = [end.post(MIB) for end in ours]
    aborter.close(theirs)
    assert_remote_errors(survivor.outcomes(requests), "has closed the connection")
    survivor.close(ours)


def test_a_receiver_aborts_while_the_sender_is_frozen_and_nothing_lands_later(ranks):
    source, target = ranks
    (sender,), (receiver,) = ends = connect(source, target)
    exchange(ranks, ends, [MIB])
    sender.fill(RandomBytes(1).take(4 * MIB))
    send = sender.post(4 * MIB)
    assert has_delivered_all(source)
    with source.process.frozen():
        receiver.post(4 * MIB)
        target.close([receiver])
        before = receiver.read(4 * MIB)
    assert_remote_errors(source.outcomes([send]), "has closed the connection")
    pause_briefly()
    assert not difference(receiver.read(4 * MIB), before)
    source.close([sender])


def test_a_sender_aborts_while_the_receiver_is_frozen_and_its_memory_is_not_read_later(ranks):
    source, target = ranks
    (sender,), (receiver,) = ends = connect(source, target)
    exchange(ranks, ends, [1, MIB])
    sender.post(MIB, 3 * MIB)
    assert has_delivered_all(source)
    with target.process.frozen():
        source.close([sender])
        sender.fill(RandomBytes(1).take(4 * MIB))
    receive = receiver.post(MIB)
    assert_remote_errors(target.outcomes([receive]), "revoked")
    assert difference(receiver.read(MIB), RandomBytes(1).take(4 * MIB)[3 * MIB :])
    target.close([receiver])


def test_a_listener_that_is_closed_before_it_accepts_fails_its_sender(ranks):
    source, target = ranks
    (sender,), _ = source.set_up(target.listen(1))
    target.stop_listening()
    assert_remote_errors(source.outcomes([sender.post(MIB)]), "has closed the connection")
    source.close([sender])


def test_what_a_failed_set_up_never_made_may_be_closed(ranks):
    for name, *arguments in ("deregMr", None, None), ("closeSend", None), ("closeRecv", None):
        assert ranks[0].plugin.call(name, *arguments) is None


def test_aborts_and_reloads_leave_nothing_behind(ranks):
    def one_communicator():
        ends = ring(ranks, 2)
        exchange(ranks, ends, [100, MIB])
        for own in ends:
            for end in own:
                end.post(100)
                end.post(MIB, MIB)
        for rank, own in zip(ranks, ends, strict=True):
            rank.close(own)
        ranks[0].reload(PLUGIN)
        # NCCL 2.27 to 2.29 forget the path when they unload a plugin, and then ask for the default name.
        ranks[1].reload("libnccl-net.so")

    def held():
        (stats,) = ranks[0].stats()
        return stats["regions"], stats["tickets"], stats["transfers"]["active"]

    one_communicator()
    threads = ranks[0].process.resources()["threads"]
    for _ in range(4):
        one_communicator()
    assert eventually(lambda: held() == (0, 0, 0)), held()
    assert ranks[0].process.resources()["threads"] <= threads


def test_a_killed_rank_fails_what_waits_for_it_and_other_ranks_go_on(ranks, start_rank, hosts):
    survivor, victim = ranks[0], start_rank(hosts[1])
    ours, theirs = ring([survivor, victim], 1)
    exchange([survivor, victim], [ours, theirs], [100, MIB])
    handles = victim.listen(1)
    requests = [end.post(MIB) for end in ours]
    assert has_delivered_all(survivor)
    victim.process.kill()
    assert_remote_errors(survivor.outcomes(requests), f"nccl-{victim.process.pid}")
    with pytest.raises(Failure, match="REMOTE_ERROR"):
        survivor.set_up(handles)
    survivor.close(ours)

    ends = ring(ranks, 1)
    exchange(ranks, ends, [100, MIB])
    for rank, own in zip(ranks, ends, strict=True):
        rank.close(own)


def finish_and_exit(rank, requests):
    rank.wait(requests)
    os._exit(0)


def test_a_rank_that_exits_as_soon_as_it_is_done_fails_nobody(ranks, start_rank, hosts):
    stayer, leaver = ranks[0], start_rank(hosts[1])
    (our_sender, our_receiver), (their_sender, their_receiver) = ring([stayer, leaver], 1)
    their_sender.fill(RandomBytes(1).take(100))
    requests = [their_sender.post(100), their_receiver.post(MIB)]
    leaver.process.send(finish_and_exit, leaver, requests)
    send = our_sender.post(MIB)
    assert leaver.process.exit_status() == 0
    assert stayer.wait([send, our_receiver.post(MIB)]) == [MIB, 100]
    assert not difference(our_receiver.read(100), RandomBytes(1))
    stayer.close([our_sender, our_receiver])


def test_a_late_rank_is_waited_for_and_a_frozen_one_is_not(ranks, start_rank, hosts):
    waiter = start_rank(hosts[0], CROSSDOCK_TIMEOUT=str(SHORT_TIMEOUT))
    other = ranks[1]
    (sender, short_sender, receiver, _), theirs = ring([waiter, other], 2)
    late = waiter.process.start(waiter.outcomes, [sender.post(MIB), receiver.post(MIB)])
    time.sleep(SHORT_TIMEOUT + 1)
    assert other.outcomes([theirs[0].post(MIB), theirs[2].post(MIB)]) == late.result() == [MIB, MIB]

    handles = other.listen(1)
    offered = sender.post(MIB)
    assert has_delivered_all(waiter)
    with other.process.frozen():
        connecting = waiter.process.start(waiter.set_up, handles)
        assert_remote_errors(
            waiter.outcomes([offered, short_sender.post(1), receiver.post(MIB)]), "no progress"
        )
        assert_remote_errors([connecting.exception()], "no progress")
        waiter.close([sender, short_sender, receiver])
    other.stop_listening()
    other.close(theirs)
