"""Sends meet their receives in order and arrive whole, in every way that NCCL posts them."""

import pytest
from harness.memory import KIB, MIB, RandomBytes, difference
from harness.waiting import eventually

from integrations.nccl.driver import EMPTY, Protocol, message
from integrations.nccl.job import connect, exchange, ring
from integrations.nccl.library import CUDA_MEMORY, MAX_REQUESTS, Failure

# The longest send that travels in a notification.
EAGER = 32 * KIB
SIZES = {
    Protocol.LL: [16, 0, EAGER, EAGER + 16, 64 * KIB] * 8,
    Protocol.LL128: [128, 0, EAGER + 128, 600 * KIB] * 5,
    Protocol.SIMPLE: [1, 0, 13, EAGER, EAGER + 1, 64 * KIB + 1, 512 * KIB] * 5,
}


def test_a_ring_carries_every_protocol_on_the_same_connections(ranks):
    ends = ring(ranks, 2, tuple(Protocol))
    before = ranks[0].bytes_read("tcp")
    for protocol, sizes in SIZES.items():
        exchange(ranks, ends, sizes, protocol)
    exchange(ranks, ends, [MIB] * 9)
    long_sends = 9 * MIB + sum(size for sizes in SIZES.values() for size in sizes if size > EAGER)
    assert ranks[0].bytes_read("tcp") - before >= 2 * long_sends
    for rank, own in zip(ranks, ends, strict=True):
        rank.close(own)
    assert f"received {9 * MIB + sum(map(sum, SIZES.values()))} bytes from nccl-" in ranks[0].logged()[-1]


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_rank_connects_to_itself(start_rank, transport):
    rank = start_rank(CROSSDOCK_TRANSPORTS=transport)
    exchange([rank], ring([rank], 1), SIZES[Protocol.SIMPLE])
    assert rank.bytes_read(transport) > 0


@pytest.mark.parametrize("nbytes", [100, 100 * KIB])
def test_a_connection_holds_32_requests_and_declines_more(ranks, nbytes):
    source, target = ranks
    (sender,), (receiver,) = connect(source, target)
    sender.fill(RandomBytes(2).take(MAX_REQUESTS * nbytes))
    sends, receives = (
        [end.post(nbytes, index * nbytes) for index in range(MAX_REQUESTS)] for end in (sender, receiver)
    )
    assert all(sends + receives)
    assert sender.post(nbytes) is receiver.post(nbytes) is None
    assert target.wait(receives[::-1]) == source.wait(sends) == [nbytes] * MAX_REQUESTS
    assert not difference(receiver.read(MAX_REQUESTS * nbytes), RandomBytes(2))
    assert not difference(receiver.read(KIB, MAX_REQUESTS * nbytes), EMPTY)
    exchange(ranks, [[sender], [receiver]], [nbytes])
    source.close([sender])
    target.close([receiver])


def post_on_each(ends, nbytes, count):
    return [end.post(nbytes, 0, Protocol.LL) for end in ends for _ in range(count)]


def test_short_sends_wait_for_a_rank_that_is_outside_nccl_and_do_not_overfill_its_queue(ranks):
    """They add up to more than the 16 MiB of unread notifications that an endpoint takes from one peer."""
    source, target = ranks
    senders, receivers = connect(source, target, 40, (Protocol.LL,))
    sends = source.process.run(post_on_each, senders, EAGER, 16)
    assert eventually(lambda: source.stats()[0]["transfers"]["active"] == 0)
    receives = target.process.run(post_on_each, receivers, EAGER, 16)
    assert target.wait(receives) == source.wait(sends) == [EAGER] * len(sends)
    source.close(senders)
    target.close(receivers)


def test_short_sends_stay_in_notifications_for_as_long_as_they_are_received(ranks):
    ends = connect(*ranks)
    before = ranks[1].bytes_read("tcp")
    for _ in range(12):
        exchange(ranks, ends, [EAGER] * 4)
        assert eventually(lambda: ranks[1].stats()[0]["transfers"]["active"] == 0)
    assert ranks[1].bytes_read("tcp") == before
    for rank, own in zip(ranks, ends, strict=True):
        rank.close(own)


@pytest.mark.parametrize("protocol", Protocol)
def test_the_network_never_writes_where_the_gpu_polls_for_flags(ranks, protocol):
    source, target = ranks
    (sender,), (receiver,) = connect(source, target, 1, (protocol,))
    contents = message(protocol, 5, protocol.step_bytes)
    sender.fill(contents, 0, protocol)
    send = sender.post(len(contents), 0, protocol)
    assert eventually(lambda: source.stats()[0]["transfers"]["active"] == 0)
    # The offer has arrived, so this call starts the read. The send ends once the bytes have been read.
    receive = receiver.post(len(contents), 0, protocol)
    source.wait([send])
    expected = contents if protocol is Protocol.SIMPLE else EMPTY
    assert not difference(receiver.read(len(contents), 0, protocol), expected)
    target.wait([receive])
    assert not difference(receiver.read(len(contents), 0, protocol), contents)
    source.close([sender])
    target.close([receiver])


def test_connections_that_share_a_buffer_share_its_region_and_outlive_each_other(ranks):
    source, target = ranks
    (first,), receivers = connect(source, target)
    regions = source.stats()[0]["regions"]
    (second,), _ = source.set_up(target.listen(1), sharing=first)
    receivers += target.set_up([])[1]
    assert source.stats()[0]["regions"] == regions
    for sender, receiver in zip((first, second), receivers, strict=True):
        exchange(ranks, [[sender], [receiver]], [MIB])
        source.close([sender])
    assert source.stats()[0]["regions"] == regions - 1
    target.close(receivers)


@pytest.mark.parametrize("nbytes", [100, MIB])
def test_a_send_that_is_longer_than_its_receive_is_refused(ranks, nbytes):
    source, target = ranks
    (sender,), (receiver,) = connect(source, target)
    sender.fill(RandomBytes(3).take(nbytes))
    receive = receiver.post(nbytes - 1)
    sender.post(nbytes)
    with pytest.raises(Failure, match=f"INVALID_USAGE.*sent {nbytes} bytes to a receive of {nbytes - 1}"):
        target.wait([receive])
    assert not difference(receiver.read(nbytes), EMPTY)
    with pytest.raises(Failure, match=r"REMOTE_ERROR.*has closed the connection"):
        source.wait([sender.post(MIB)])
    source.close([sender])
    target.close([receiver])


def test_calls_that_break_the_interfaces_rules_are_refused(ranks):
    source, target = ranks
    (sender,), (receiver,) = connect(source, target)
    with pytest.raises(Failure, match=r"INTERNAL_ERROR.*only host memory"):
        source.plugin.register(sender.comm, 1 << 40, MIB, CUDA_MEMORY)
    with pytest.raises(Failure, match=r"INTERNAL_ERROR.*no grouped receives"):
        target.plugin.receive(receiver.comm, None, 0, None, count=2)
    for end in sender, receiver:
        with pytest.raises(Failure, match=r"INTERNAL_ERROR.*not all in the memory"):
            end.post(MIB, 3 * MIB + 1)
    with pytest.raises(Failure, match=r"INVALID_USAGE.*not a crossdock ticket"):
        source.plugin.connect(b"\xff" * 128)
    source.close([sender])
    target.close([receiver])


def test_one_connection_spreads_over_every_path(rig, start_rank):
    ranks = [start_rank(host) for host in rig.hosts]
    ends = connect(*ranks)
    carried = rig.counter()

    def has_used_every_path():
        exchange(ranks, ends, [MIB] * 16)
        return min(carried()) > MIB

    assert eventually(has_used_every_path)
