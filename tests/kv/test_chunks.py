"""Several sends of one request fill one receive, which may want any range of their tokens."""

from dataclasses import replace

import pytest
from crossdock import kv
from harness.waiting import MAX_WAIT, eventually

from kv.conftest import ALL_PARTS, BLOCKS, SPECULATIVE, in_both_modes, on_some_routes
from kv.rank import Shape, outcome, remote_outcome

by_send_and_by_offer = pytest.mark.parametrize("is_open", [False, True], ids=["send", "offer"])


def chunk(start, stop):
    return replace(BLOCKS, start=start, tokens=stop)


def calls(sender, receiver, is_open):
    return (
        (sender.worker.offer, receiver.other.claim)
        if is_open
        else (sender.other.send, receiver.other.receive)
    )


@on_some_routes
@in_both_modes
def test_each_chunk_can_be_overwritten_as_soon_as_it_is_free(process_pair, mode):
    sender, receiver = process_pair(Shape(widths=(128,), block_tokens=16, blocks=64))
    for is_open, request in enumerate("ab"):
        send, receive = calls(sender, receiver, is_open)
        received = receive(request, kv.Blocks(range(64), 1000))
        for start, stop in ((0, 22), (22, 700), (700, 1000)):
            assert not received.done()
            blocks = kv.Blocks(range(-(-stop // 16)), stop, start)
            sender.fill(request, blocks)
            send(request, blocks, mode=mode, last=stop == 1000 if is_open else None).wait()
            sender.fill("the next request", blocks)
        assert remote_outcome(received) is None
        receiver.expect(request, kv.Blocks(range(64), 1000))
        assert receiver.matches()
        assert sender.tickets() == receiver.tickets() == 0


@in_both_modes
@pytest.mark.parametrize("wanted", [(0, 10), (0, 9), (1, 3), (5, 6), (7, 10), (2, 2)])
@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_a_receiver_takes_any_range_without_being_told_of_the_chunks(local_pair, mode, wanted, first):
    sender, receiver = local_pair()
    sender.fill("r", BLOCKS)
    receiver.expect("r", chunk(*wanted))
    received = receiver.other.receive("r", chunk(*wanted)) if first == "receiver" else None
    sent = []
    for edges in ((0, 4), (4, 7), (7, 10)):
        sent.append(sender.other.send("r", chunk(*edges), mode=mode))
        if received:
            sent[-1].wait(MAX_WAIT)
    received = received or receiver.other.receive("r", chunk(*wanted))
    for handoff in (received, *sent):
        handoff.wait(MAX_WAIT)
    assert receiver.matches()
    assert (
        sum(handoff.nbytes for handoff in sent) == received.nbytes == len(range(*wanted)) * 3 * 2 * 4 * 16 * 2
    )


def test_a_receive_for_each_chunk_works_too(local_pair):
    sender, receiver = local_pair()
    sender.fill("r", BLOCKS)
    sent = [sender.other.send("r", chunk(*edges)) for edges in ((0, 4), (4, 10))]
    for edges in ((0, 4), (4, 10)):
        receiver.other.receive("r", chunk(*edges)).wait(MAX_WAIT)
    receiver.expect("r", BLOCKS)
    assert receiver.matches()
    assert [outcome(handoff) for handoff in sent] == [None, None]


@by_send_and_by_offer
@in_both_modes
@pytest.mark.parametrize("missing", [None, *ALL_PARTS])
def test_parts_may_come_with_the_last_chunk_but_must_come(local_pair, is_open, mode, missing):
    sender, receiver = local_pair(SPECULATIVE)
    send, receive = calls(sender, receiver, is_open)
    sender.fill("r", ALL_PARTS)
    received = receive("r", ALL_PARTS)
    send("r", {"target": chunk(0, 6)}, mode=mode, last=False).wait(MAX_WAIT)
    rest = {
        name: blocks for name, blocks in (ALL_PARTS | {"target": chunk(6, 10)}).items() if name != missing
    }
    errors = outcome(send("r", rest, mode=mode, last=True)), outcome(received)
    if missing:
        assert all(isinstance(error, kv.Mismatch) for error in errors)
    else:
        receiver.expect("r", ALL_PARTS)
        assert errors == (None, None)
        assert receiver.matches()


@pytest.mark.parametrize(("start", "message"), [(5, "expects the tokens 4 up to 10"), (3, "overlap")])
def test_chunks_with_a_hole_or_an_overlap_fail_both_sides(local_pair, start, message):
    sender, receiver = local_pair()
    received = receiver.other.receive("r", BLOCKS)
    sender.other.send("r", chunk(0, 4)).wait(MAX_WAIT)
    for handoff in (sender.other.send("r", chunk(start, 10)), received):
        with pytest.raises(kv.Mismatch, match=message):
            handoff.wait(MAX_WAIT)


@by_send_and_by_offer
@pytest.mark.parametrize("cause", ["sender", "receiver", "sender, before the receive", "decline"])
def test_a_failure_fails_the_running_chunks_and_the_later_ones(local_pair, is_open, cause):
    sender, receiver = local_pair()
    send, receive = calls(sender, receiver, is_open)
    handoffs = [send("r", chunk(*edges), stream=True, last=False, lease=1e6) for edges in ((0, 2), (2, 4))]
    if cause in ("sender", "receiver"):
        handoffs.append(receive("r", BLOCKS, lease=1e6))
    receiver.other.decline("r") if cause == "decline" else handoffs[-(cause == "receiver")].abort()
    errors = list(map(outcome, handoffs))
    if cause == "sender, before the receive":
        errors.append(outcome(receive("r", BLOCKS, lease=1e6)))
    errors += [outcome(send("r", chunk(start, start + 2), last=False, lease=1e6)) for start in (4, 6)]
    assert all(isinstance(error, kv.Aborted) for error in errors)
    assert sender.tickets() == receiver.tickets() == 0


@by_send_and_by_offer
def test_a_receiver_whose_next_chunk_never_comes_says_which(local_pair, is_open):
    sender, receiver = local_pair()
    send, receive = calls(sender, receiver, is_open)
    received = receive("r", BLOCKS, lease=1e6)
    send("r", chunk(0, 4), last=False).wait(MAX_WAIT)
    assert eventually(lambda: "send the tokens 4 up to 10 of part 'kv'" in received._state._describe_wait())
    sender.close()
    assert outcome(received) is not None
    assert receiver.tickets() == 0
