"""Notifications arrive once and in order while the peer lives. If it dies, the next call for it fails."""

import sys
import time

import pytest
from harness.memory import MIB
from harness.routes import CROSS_MEMORY, TCP, on_route, on_routes
from harness.waiting import eventually

from integrations.nixl.agent import connected_pair, error_name


def numbered(count, length=0):
    return [(b"%d" % number).ljust(length) for number in range(count)]


def send(agent, notifications):
    """Returns how many notifications `send_notif` accepted."""
    for count, notification in enumerate(notifications):
        if error_name(agent.nixl.send_notif, "prefill", notification):
            return count
    return len(notifications)


@on_routes(lambda route: route in (CROSS_MEMORY, TCP))
@pytest.mark.parametrize("connected", [False, True])
def test_notifications_reach_a_peer_that_was_frozen_past_the_timeout(make_agent, cluster, connected):
    decode, prefill = make_agent("decode", timeout=str(cluster.short_timeout)), make_agent("prefill")
    metadata = prefill.metadata()
    if connected:
        decode.add(metadata)
        assert decode.move("READ", "prefill", [0], [0]) == "DONE"
    with prefill.process.frozen():
        decode.add(metadata)
        assert decode.process.run(send, decode, numbered(3)) == 3
        time.sleep(3 * cluster.short_timeout)
        decode.nixl.send_notif("prefill", b"last")
        decode.nixl.remove_remote_agent("prefill")
    assert [notification for _, notification in prefill.notifications(4)] == [*numbered(3), b"last"]
    assert prefill.nixl.get_new_notifs() == {}


def send_from(agent, first):
    return send(agent, numbered(40, MIB)[first:])


def receive(agent, count):
    return [notification for _, notification in agent.notifications(count)] == numbered(count, MIB)


@on_route(TCP)
def test_notifications_wait_for_a_full_queue_until_the_senders_own_limit(make_agent):
    decode, prefill = connected_pair(make_agent)
    count = 0
    while count <= 16:  # The peer's notification queue holds 16 MiB.
        count += decode.process.run(send_from, decode, count)
    assert count <= 32
    assert prefill.process.run(receive, prefill, count)
    assert eventually(lambda: decode.process.run(send, decode, [b"more"]))
    assert prefill.notifications(1) == [("decode", b"more")]


@on_route(TCP)
@pytest.mark.parametrize("call", ["send_notif", "make_prepped_xfer"])
def test_a_lost_notification_fails_the_next_call_for_its_agent_alone(make_agent, call):
    decode, prefill = connected_pair(make_agent)
    prefill.process.freeze()
    decode.nixl.send_notif("prefill", b"lost")
    prefill.process.kill()
    arguments = (
        (decode.nixl.send_notif, "prefill", b"")
        if call == "send_notif"
        else (decode.request, "READ", "prefill", [0], [0])
    )
    assert eventually(lambda: decode.process.run(error_name, *arguments) == "nixlRemoteDisconnectError")
    decode.nixl.send_notif("decode", b"self")
    assert decode.notifications(1) == [("decode", b"self")]


@on_route(TCP)
def test_an_agent_exits_while_notifications_wait_for_a_frozen_peer(make_agent):
    decode, prefill = connected_pair(make_agent, timeout="1000")
    with prefill.process.frozen():
        decode.nixl.send_notif("prefill", b"never")
        decode.process.send(sys.exit, 3)
        assert decode.process.exit_status() == 3
