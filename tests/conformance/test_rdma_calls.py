"""Signals, notifications and atomics over Soft-RoCE."""

from pathlib import Path

from harness.cluster import grant
from harness.memory import KIB, RandomBytes
from harness.routes import RDMA, on_route
from harness.softroce import unplugged
from harness.waiting import eventually

pytestmark = on_route(RDMA)


def tcp_segments_sent():
    lines = Path("/proc/net/snmp").read_text().splitlines()
    names, values = (line.split() for line in lines if line.startswith("Tcp:"))
    return int(values[names.index("OutSegs")])


def transport_of_calls(holder, word):
    transfer = holder.fetch_add(word, 0)
    transfer.wait()
    return transfer.transport


def pair_with_counter(cluster, **options):
    pair = grant(cluster.holder(**options), cluster.owner(**options), 4 * KIB, local=RandomBytes(1))
    counter = pair.owner.buffer(8)
    word = pair.holder.open(pair.owner.export(counter.span))
    pair.write().wait()
    assert eventually(lambda: transport_of_calls(pair.holder, word) == "rdma")
    return pair, counter, word


def test_signals_and_notifications_send_no_tcp_segment(cluster):
    pair, counter, word = pair_with_counter(cluster)
    rounds = []

    def is_silent():
        before = tcp_segments_sent()
        for _ in range(20):
            pair.write(signal=word, notify=b"done").wait()
        rounds.append(20)
        return tcp_segments_sent() == before

    # A second rail may still be connecting during the first round.
    assert eventually(is_silent)
    assert counter.word() == len(pair.owner.collect(sum(rounds))) == sum(rounds)


def test_they_fail_over_with_their_transfer_and_come_back(cluster):
    pair, counter, word = pair_with_counter(cluster, transports=["rdma", "tcp"])
    with unplugged(2), unplugged(3):
        assert pair.holder.fetch_add(word, 1).wait() == 0
        pair.local.fill(RandomBytes(2))
        pair.write(signal=word, notify=b"once").wait()
    assert eventually(lambda: transport_of_calls(pair.holder, word) == "rdma")
    assert counter.word() == 2
    assert pair.owner.collect(1) == [b"once"]
    assert not pair.owner.notifications()
    assert not pair.owned.differs_from(RandomBytes(2))
