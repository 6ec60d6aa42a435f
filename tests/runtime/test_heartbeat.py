"""Heartbeats and wake-ups, which hand-offs and process groups share."""

import time

import crossdock
import numpy as np
import pytest
from crossdock._runtime.heartbeat import INTERVAL_SECONDS, Heartbeat, export_word, is_word
from crossdock._runtime.wakeup import Waker
from harness.waiting import MAX_WAIT, eventually

PREFIX = b"\0crossdock.test"


@pytest.fixture
def owner():
    with crossdock.Endpoint(listen="127.0.0.1") as endpoint:
        yield endpoint


def test_polling_sends_one_heartbeat_in_each_interval(endpoint, owner):
    heartbeat = Heartbeat(endpoint, endpoint.open(export_word(owner)))
    start = time.monotonic()
    assert heartbeat.poll(start) is None
    assert heartbeat.pending
    assert eventually(lambda: heartbeat.poll(start) is None and not heartbeat.pending)
    assert endpoint.stats()["transfers"]["started"] == 1
    assert heartbeat.poll(time.monotonic() + 2 * INTERVAL_SECONDS) is None
    assert endpoint.stats()["transfers"]["started"] == 2


def test_a_revoked_word_is_reported_once(endpoint, owner):
    ticket = export_word(owner)
    heartbeat = Heartbeat(endpoint, endpoint.open(ticket))
    owner.revoke(ticket)
    crossdock.wait([heartbeat.send()], MAX_WAIT)
    assert isinstance(heartbeat.take_error(), crossdock.AccessDenied)
    assert heartbeat.take_error() is None


def test_other_tickets_are_not_taken_for_a_word(endpoint, owner):
    assert is_word(endpoint.open(export_word(owner)))
    assert not is_word(endpoint.open(owner.export(np.zeros(2, np.uint64))))
    assert not is_word(endpoint.open(owner.export(np.zeros(1, np.uint64), "r")))


def test_a_wake_up_follows_its_transfers_and_is_harmless_after_closing(endpoint, owner):
    retained, target = [], np.zeros(1 << 20, np.uint8)
    waker = Waker(owner, owner.open(export_word(owner)).peer, PREFIX, retained.append)
    write = owner.write(np.ones_like(target), owner.open(endpoint.export(target)))
    waker.wake([write], b"7")
    assert [each.payload for each in owner.notifications(MAX_WAIT, PREFIX)] == [PREFIX + b"7"]
    assert target.all()
    owner.close()
    waker.wake()
    assert len(retained) == 1
