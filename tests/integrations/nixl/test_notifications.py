"""A notification arrives once and in order while its agent lives; otherwise the next call for it fails."""

import sys
import time

import pytest
from harness.routes import CROSS_MEMORY, TCP, on_route, on_routes
from harness.waiting import eventually

from integrations.nixl.agent import pair_of, refusal_of

MEBIBYTE = 1 << 20


def numbered(count, length=0):
    return [(b"%d" % number).ljust(length) for number in range(count)]


def send(agent, notes):
    """Returns how many were accepted."""
    for count, note in enumerate(notes):
        if refusal_of(agent.nixl.send_notif, "prefill", note):
            return count
    return len(notes)


@on_routes(lambda route: route in (CROSS_MEMORY, TCP))
@pytest.mark.parametrize("connected", [False, True])
def test_they_reach_a_peer_that_was_frozen_past_the_timeout(make, cluster, connected):
    decode, prefill = make("decode", timeout=str(cluster.short_timeout)), make("prefill")
    card = prefill.card()
    if connected:
        decode.add(card)
        assert decode.move("READ", "prefill", [0], [0]) == "DONE"
    with prefill.process.frozen():
        decode.add(card)
        assert decode.process.run(send, decode, numbered(3)) == 3
        time.sleep(3 * cluster.short_timeout)
        decode.nixl.send_notif("prefill", b"last")
        decode.nixl.remove_remote_agent("prefill")
    assert [note for _, note in prefill.notes(4)] == [*numbered(3), b"last"]
    assert prefill.nixl.get_new_notifs() == {}


def send_from(agent, first):
    return send(agent, numbered(40, MEBIBYTE)[first:])


def receive(agent, count):
    return [note for _, note in agent.notes(count)] == numbered(count, MEBIBYTE)


@on_route(TCP)
def test_they_wait_for_a_full_queue_and_the_call_fails_past_a_bound(make):
    decode, prefill = pair_of(make)
    count = 0
    while count <= 16:  # what the peer's queue holds
        count += decode.process.run(send_from, decode, count)
    assert count <= 32
    assert prefill.process.run(receive, prefill, count)
    assert eventually(lambda: decode.process.run(send, decode, [b"more"]))
    assert prefill.notes(1) == [("decode", b"more")]


@on_route(TCP)
@pytest.mark.parametrize("call", ["send_notif", "make_prepped_xfer"])
def test_a_loss_fails_the_next_call_for_its_agent_alone(make, call):
    decode, prefill = pair_of(make)
    prefill.process.freeze()
    decode.nixl.send_notif("prefill", b"lost")
    prefill.process.kill()
    arguments = (
        (decode.nixl.send_notif, "prefill", b"")
        if call == "send_notif"
        else (decode.request, "READ", "prefill", [0], [0])
    )
    assert eventually(lambda: decode.process.run(refusal_of, *arguments) == "nixlRemoteDisconnectError")
    decode.nixl.send_notif("decode", b"self")
    assert decode.notes(1) == [("decode", b"self")]


@on_route(TCP)
def test_an_agent_exits_while_they_wait_for_a_frozen_peer(make):
    decode, prefill = pair_of(make, timeout="1000")
    with prefill.process.frozen():
        decode.nixl.send_notif("prefill", b"never")
        decode.process.send(sys.exit, 3)
        assert decode.process.exit_status() == 3
