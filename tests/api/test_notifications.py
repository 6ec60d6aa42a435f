"""Which thread receives a notification, and which quota the notification counts against."""

from concurrent.futures import ThreadPoolExecutor

import crossdock
import pytest

RESERVED = b"\0crossdock.test"


def test_notifications_with_the_reserved_prefix_have_their_own_quota(endpoint):
    with crossdock.Endpoint(listen="127.0.0.1") as sender:
        peer = sender.open(endpoint.export({})).peer
        for _ in range(16):
            sender.notify(peer, bytes(1 << 20)).wait()
        with pytest.raises(crossdock.LimitExceeded):
            sender.notify(peer, b"one more").wait()
        sender.notify(peer, RESERVED).wait()
    assert [notification.payload for notification in endpoint.notifications(prefix=RESERVED)] == [RESERVED]


def test_each_waiting_thread_gets_what_starts_with_its_prefix(endpoint):
    prefixes = [b"a", b"bb", b"bc", b"ccc", RESERVED]
    peer = endpoint.open(endpoint.export({})).peer
    with ThreadPoolExecutor(len(prefixes)) as threads:
        taken = [threads.submit(endpoint.notifications, 20, prefix) for prefix in prefixes]
        for payload in [b"b", *(prefix + b"!" for prefix in prefixes)]:
            endpoint.notify(peer, payload).wait()
        assert [
            [notification.payload for notification in notifications.result()] for notifications in taken
        ] == [[p + b"!"] for p in prefixes]
    assert [notification.payload for notification in endpoint.notifications()] == [b"b"]


def test_a_notification_to_the_endpoint_itself_needs_no_connection(endpoint):
    peer = endpoint.open(endpoint.export({})).peer
    assert endpoint.notify(peer, b"wake").done()
    assert [(notification.peer, notification.payload) for notification in endpoint.notifications()] == [
        (peer, b"wake")
    ]


def test_a_long_chain_of_notifications_to_the_endpoint_itself_arrives(endpoint):
    peer = endpoint.open(endpoint.export({})).peer
    with crossdock.Endpoint(listen="127.0.0.1") as other:
        bulk = bytes(64 << 20)
        last = endpoint.write(bulk, endpoint.open(other.export(bytearray(len(bulk)))))
        for _ in range(30_000):
            last = endpoint.notify(peer, b"link", after=last)
        last.wait()
    assert len(endpoint.notifications()) == 30_000
