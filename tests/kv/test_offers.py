"""An offer goes to the first instance that claims it, and a claim that can't be met fails at once."""

from dataclasses import replace

import crossdock
import pytest
from crossdock import kv
from harness.routes import MAPPED, TCP, on_routes
from harness.waiting import MAX_WAIT, eventually, pause_briefly
from msgspec import msgpack

from kv.conftest import ALL_PARTS, BLOCKS, SPECULATIVE, in_both_modes, on_some_routes
from kv.rank import Shape, connect, outcome, remote_outcome


def settle(sender, receiver, name="settle"):
    """Returns once each worker has handled what the other has sent so far."""
    sent = sender.worker.offer(name, dict.fromkeys(sender.pools, kv.Blocks([])))
    receiver.other.claim(name, dict.fromkeys(receiver.pools, kv.Blocks([]))).wait(MAX_WAIT)
    sent.wait(MAX_WAIT)


@in_both_modes
@pytest.mark.parametrize("first", ["offer", "claim"])
def test_the_sender_needs_no_manifest(local_rank, mode, first):
    sender, receiver = local_rank(), local_rank(Shape(block_tokens=8))
    receiver.connect(sender.worker.manifest)
    sender.fill("r", BLOCKS)
    calls = {
        "offer": lambda: sender.worker.offer("r", BLOCKS, mode=mode),
        "claim": lambda: receiver.other.claim("r", BLOCKS),
    }
    handoffs = [calls.pop(first)()]
    settle(sender, receiver)
    assert not handoffs[0].done()
    handoffs.append(calls.popitem()[1]())
    assert list(map(outcome, handoffs)) == [None, None]
    receiver.expect("r", BLOCKS)
    assert receiver.matches()
    assert all(0 < handoff.seconds < 10 * MAX_WAIT for handoff in handoffs)


def test_an_offer_waits_for_every_rank_that_needs_it_and_ends_where_none_does(local_rank):
    latent = Shape(axes="block token dim", kv_heads=1)
    senders = [local_rank(shape) for shape in latent.sharded(3)]
    receivers = [local_rank(replace(latent, layers=layers)) for layers in (range(1), range(1, 3))]
    connect(senders, receivers)
    sent = [rank.worker.offer("r", BLOCKS, lease=1e6) for rank in senders]
    receivers[0].other.claim("r", BLOCKS).wait(MAX_WAIT)
    pause_briefly()
    assert not any(handoff.done() for handoff in sent)
    receivers[1].other.claim("r", BLOCKS).wait(MAX_WAIT)
    assert list(map(outcome, sent)) == [None] * 3
    assert [handoff.nbytes > 0 for handoff in sent] == [True, False, False]


@pytest.mark.parametrize("cause", ["expired", "aborted", "withdrawn", "declined", "taken", "never made"])
def test_a_claim_of_an_offer_that_is_over_fails_at_once_and_gets_nothing(local_pair, cause):
    sender, receiver = local_pair()
    sender.fill("r", BLOCKS)
    if cause != "never made":
        sent = sender.worker.offer("r", BLOCKS, lease=0 if cause == "expired" else 1e6)
        {
            "expired": lambda: None,
            "aborted": sent.abort,
            "withdrawn": lambda: sender.worker.withdraw("r"),
            "declined": lambda: receiver.other.decline("r"),
            "taken": lambda: receiver.other.claim("r", kv.Blocks([])).wait(MAX_WAIT),
        }[cause]()
        assert isinstance(outcome(sent), {"expired": kv.Expired, "taken": type(None)}.get(cause, kv.Aborted))
    sender.fill("the next request", BLOCKS)
    with pytest.raises(kv.Gone, match="at 'prefill'"):
        receiver.other.claim("r", BLOCKS, lease=1e6, within=0 if cause == "never made" else None).wait(
            MAX_WAIT
        )
    assert receiver.matches()


@pytest.mark.parametrize("cause", ["decline", "abort", "withdraw", "too late"])
def test_an_offer_that_nobody_will_claim_fails_at_once(local_pair, cause):
    sender, receiver = local_pair()
    if cause == "decline":
        receiver.other.decline("r")
    else:
        received = receiver.other.claim("r", BLOCKS, lease=1e6, within=0.01 if cause == "too late" else None)
        settle(sender, receiver, "claimed")
        received.abort() if cause == "abort" else cause == "withdraw" and sender.worker.withdraw("r")
        assert type(outcome(received)) is (kv.Aborted if cause == "abort" else kv.Gone)
    settle(sender, receiver)
    assert isinstance(outcome(sender.worker.offer("r", BLOCKS, lease=1e6)), kv.Aborted)


def test_a_claim_that_needs_the_offer_to_exist_gets_one_that_does(local_pair):
    sender, receiver = local_pair()
    for name in map(str, range(20)):
        sender.worker.offer(name, BLOCKS)
        receiver.other.claim(name, BLOCKS, within=0).wait(MAX_WAIT)
    with pytest.raises(crossdock.Error, match=r"handed off already|offered already"):
        sender.worker.offer("0", BLOCKS).wait(MAX_WAIT)


@pytest.mark.parametrize("shape", [Shape(), Shape(tp_size=2)], ids=["the same rank", "other ranks"])
def test_a_second_claimant_gets_nothing_and_cant_harm_the_first(local_rank, local_pair, shape):
    (sender, first), second = local_pair(), local_rank(shape)
    second.connect(sender.worker.manifest)
    sender.fill("r", BLOCKS)
    sent, received = sender.worker.offer("r", BLOCKS, stream=True), first.other.claim("r", BLOCKS)
    settle(sender, first)
    with pytest.raises(kv.Gone, match="claimed already"):
        second.other.claim("r", BLOCKS).wait(MAX_WAIT)
    second.other.decline("r")
    assert isinstance(outcome(second.other.claim("other", BLOCKS, within=0)), kv.Gone)
    sent.ready()
    assert outcome(sent) is outcome(received) is None
    first.expect("r", BLOCKS)
    assert first.matches()
    assert second.matches()


@pytest.mark.parametrize("manifest", ["junk", "another model's", "another worker's"])
def test_a_claim_with_a_bad_manifest_leaves_the_offer_open(local_rank, local_pair, manifest):
    (sender, receiver), mistaken = local_pair(), local_rank()
    sent = sender.worker.offer("r", BLOCKS)
    fields = msgpack.decode(mistaken.worker.manifest)
    fields["parts"][0]["model"] = "other"
    mistaken.connect(sender.worker.manifest)
    mistaken.worker._loop.encoded_manifest, message = {
        "junk": (b"junk", "malformed"),
        "another model's": (msgpack.encode(fields), "the model of part"),
        "another worker's": (receiver.worker.manifest, "another worker's manifest"),
    }[manifest]
    with pytest.raises(kv.Gone, match=message):
        mistaken.other.claim("r", BLOCKS).wait(MAX_WAIT)
    assert outcome(receiver.other.claim("r", BLOCKS)) is outcome(sent) is None


def test_messages_about_an_earlier_claim_change_nothing(local_pair):
    sender, receiver = local_pair()
    sent, received = sender.worker.offer("r", BLOCKS, stream=True), receiver.other.claim("r", BLOCKS)
    settle(sender, receiver)
    unclaim = {"kind": "unclaim", "cause": {"fault": "aborted", "reason": ""}}
    for author, reader, body in (
        (receiver, sender, unclaim),
        (sender, receiver, {"kind": "refuse", "reason": ""}),
    ):
        ours, theirs = (msgpack.decode(rank.worker.manifest) for rank in (author, reader))
        packet = {
            "worker": ours["worker"],
            "request": "r",
            "sending": author is sender,
            "serial": 0,
            "body": body,
        }
        peer = author.endpoint.open(theirs["ticket"]).peer
        author.endpoint.notify(peer, b"\0crossdock.kv" + theirs["worker"] + msgpack.encode(packet)).wait()
    sent.ready()
    assert outcome(sent) is outcome(received) is None


@pytest.mark.parametrize("renewer", ["sender", "receiver"])
def test_renewing_the_oldest_offer_hides_no_other_expiry(local_pair, renewer):
    sender, receiver = local_pair()
    for attempt in range(8):  # On a stalled machine, a short lease may run out before its renewal has come.
        name, lease = f"oldest {attempt}", 0.1 * 2**attempt
        oldest = sender.worker.offer(name, BLOCKS, lease=lease)
        others = [sender.worker.offer(f"{name}, {index}", BLOCKS, lease=lease) for index in range(4)]
        oldest.renew(1e6) if renewer == "sender" else receiver.other.renew(name, 1e6)
        for handoff in others:
            with pytest.raises(kv.Expired, match="waiting for every rank of a receiver to claim part 'kv'"):
                handoff.wait()
        if outcome(receiver.other.claim(name, BLOCKS)) is outcome(oldest) is None:
            return
    pytest.fail("no renewal kept the offer open")


@in_both_modes
@pytest.mark.parametrize("side", ["sender", "receiver"])
@pytest.mark.parametrize("missing", ALL_PARTS)
def test_neither_side_succeeds_if_one_leaves_out_a_part(local_pair, mode, side, missing):
    sender, receiver = local_pair(SPECULATIVE)
    fewer = {name: blocks for name, blocks in ALL_PARTS.items() if name != missing}
    theirs, ours = (fewer, ALL_PARTS) if side == "sender" else (ALL_PARTS, fewer)
    for handoff in (sender.worker.offer("r", theirs, mode=mode), receiver.other.claim("r", ours)):
        assert isinstance(outcome(handoff), kv.Mismatch)


@on_some_routes
def test_a_claim_during_which_the_lease_expires_fails(process_pair):
    sender, receiver = process_pair()
    sender.fill("r", BLOCKS)
    received = receiver.other.claim("r", BLOCKS)
    sent = sender.worker.offer("r", BLOCKS, stream=True, lease=1e6)
    sent.ready(0)
    assert eventually(receiver.has_moved_data)
    # The receiver is granted the other layers, and reads them only after they have been overwritten.
    with receiver.process.frozen():
        sent.ready()
        assert eventually(lambda: sender.tickets() == 2)
        sender.process.run(run_out_lease, sent)
        assert isinstance(remote_outcome(sent), kv.Expired)
        sender.fill("the next request", BLOCKS)
    assert isinstance(remote_outcome(received), kv.Expired | crossdock.AccessDenied)
    receiver.fill("r", BLOCKS, layers=[0])
    assert receiver.matches()


def run_out_lease(handoff):
    """A lease that was short from the start could run out too early on a stalled machine."""
    handoff._state.deadline = 0
    handoff._loop.submit(handoff._loop._leases.add, handoff._state)


@on_routes(lambda route: route in (MAPPED, TCP))
@pytest.mark.parametrize("killed", ["sender", "receiver"])
def test_a_death_fails_waiting_and_running_hand_offs_and_leaks_no_block(process_pair, killed):
    sender, receiver = process_pair()
    sent = [sender.worker.offer(mode, BLOCKS, mode=mode, stream=True, lease=1e6) for mode in ("push", "pull")]
    received = [receiver.other.claim(name, BLOCKS, lease=1e6) for name in ("not offered", "pull", "push")]
    for handoff in sent:
        handoff.ready(0)
    assert eventually(sender.has_moved_data)
    assert eventually(receiver.has_moved_data)
    (sender if killed == "sender" else receiver).process.kill()
    survivor, handoffs = (receiver, received) if killed == "sender" else (sender, sent)
    if killed == "receiver":
        handoffs.append(sender.worker.offer("not offered", BLOCKS, lease=1e6))
    assert all(isinstance(remote_outcome(handoff), crossdock.PeerLost) for handoff in handoffs)
    assert survivor.tickets() == 0


def test_the_table_of_offers_is_bounded(local_pair, monkeypatch):
    monkeypatch.setattr(kv._offers, "MAX_REQUESTS", 4)
    sender, receiver = local_pair()
    running = sender.worker.offer("running", BLOCKS, lease=1e6)
    claims = [receiver.other.claim(str(index), BLOCKS, lease=1e6) for index in range(20)]
    assert all(isinstance(outcome(claim), kv.Gone) for claim in claims[:16])
    assert outcome(receiver.other.claim("running", BLOCKS)) is outcome(running) is None
    offers = sender.worker._loop.router.offers
    assert (len(offers._requests), len(offers._over)) == (4, 4)
