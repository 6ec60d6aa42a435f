"""The calls that kernels make, between real processes. tests/engine/device_api/ has the simulated NICs."""

import contextlib
from dataclasses import dataclass

import crossdock
import numpy as np
import pytest
from conformance.test_interrupts import interrupt
from harness.memory import KIB, MIB, Memory, RandomBytes
from harness.process import Handle
from harness.routes import ROUTES

from device.scripts import Runner, copy, flush, put, put_signal, put_until_refused, wait

BY_NAME = {route.name: route for route in ROUTES}
CPU_WAYS = [("shm-mapped", "stores"), ("shm-mapped", "transfers"), ("tcp-ipv4", "transfers")]
GPU_WAYS = [("cuda-legacy", "stores"), ("cuda-legacy", "gpu"), ("cuda-over-tcp", "transfers")]
SENT = RandomBytes(1)
BRIEFLY = 1_000_000


def on_ways(*gpu_groups, cpu_ways=CPU_WAYS, gpu_ways=GPU_WAYS):
    """Runs a test for each route and path: on the CPU's threads, and on a GPU for each of those groups."""
    cases = [(*way, "cpu") for way in cpu_ways] + [(*way, group) for group in gpu_groups for way in gpu_ways]
    rows = [
        pytest.param(BY_NAME[name], path, group, id=f"{name}-{path}-{group}", marks=BY_NAME[name].marks)
        for name, path, group in cases
    ]
    return pytest.mark.parametrize(("route", "path", "group"), rows)


@dataclass
class Side:
    endpoint: Handle
    buffer: Handle
    runner: Handle
    ticket: bytes


@pytest.fixture
def connect(cluster, path, group, library_for):
    """Returns a sender, whose buffer has random bytes, and its peer 0, whose buffer has zeros."""

    def make_side(endpoint, nbytes, contents, **options):
        buffer = endpoint.buffer(nbytes, contents)
        its_group = "cpu" if not endpoint.memory.on_device else group
        runner = endpoint.run(Runner, endpoint, buffer, its_group, library_for(its_group), **options)
        return Side(endpoint, buffer, runner, endpoint.export(buffer.span))

    def make_both(nbytes=64 * KIB, signals=2, **options):
        receiver = make_side(cluster.owner(), nbytes, 0, signals=signals)
        sender = make_side(cluster.holder(), nbytes, SENT, **options)
        tickets = receiver.ticket, receiver.runner.channel.signals_ticket
        assert sender.runner.channel.add_peer(*tickets, force_proxy=path != "stores") == 0
        assert sender.runner.channel.path(0) == path
        return sender, receiver

    return make_both


@on_ways("thread", "warp", "block", "triton")
def test_a_kernel_that_waits_sees_the_bytes_and_the_source_is_free_after_a_flush(connect):
    share, groups = 40 * KIB, 6
    half = groups * share
    sender, receiver = connect(2 * half, signals=groups)
    # The groups' ranges have every alignment that takes a copy of its own.
    skews = [(0, 0), (16, 32), (4, 8), (1, 1), (0, 3), (7, 2)]
    starts = [(share * index + here, share * index + there) for index, (here, there) in enumerate(skews)]
    nbytes = share - 37

    receiver.runner.start(
        [[wait(index, 65535), copy(there, half + there, nbytes)] for index, (_, there) in enumerate(starts)]
    )
    scripts = [
        [
            put(here + 48, there + 48, nbytes - 48),
            put_signal(here, there, 48, index, 65535),
            flush(),
            copy(half + here, here, nbytes),
        ]
        for index, (here, there) in enumerate(starts)
    ]
    assert sender.runner.run(scripts) == [[1] * 4] * groups
    assert receiver.runner.finish() == [[1, 1]] * groups
    sender.runner.channel.close()
    receiver.runner.channel.check()

    expected = np.zeros(half, np.uint8)
    for here, there in starts:
        expected[there : there + nbytes] = SENT.take(half)[here : here + nbytes]
    assert not receiver.buffer.differs_from(np.tile(expected, 2))


@on_ways("block", "triton", cpu_ways=[], gpu_ways=[GPU_WAYS[0], GPU_WAYS[2], ("cuda-to-host", "transfers")])
def test_puts_arrive_though_waiting_kernels_fill_the_gpu(connect, route):
    """No GPU holds this many blocks at once. The puts also go round the ring, and merge into many runs."""
    groups = 9000
    sender, receiver = connect(MIB)
    waiting = groups if route.remote is not Memory.HOST else 1
    receiver.runner.start([[wait(0, groups)]] * waiting)
    starts = [48 * index + 16 * (index // 100) for index in range(groups)]
    assert sender.runner.run([[put_signal(at, at, 48), flush()] for at in starts]) == [[1, 1]] * groups
    assert receiver.runner.finish() == [[1]] * waiting
    places = np.add.outer(starts, np.arange(48))
    expected = np.zeros(MIB, np.uint8)
    expected[places] = SENT.take(MIB)[places]
    assert not receiver.buffer.differs_from(expected)


@on_ways("warp", "triton", cpu_ways=CPU_WAYS[::2], gpu_ways=GPU_WAYS[:1])
def test_a_bad_argument_moves_nothing_and_fails_every_later_call(connect, group, library_for, path):
    sender, receiver = connect(4 * KIB)
    bad_steps = [
        (put(0, 0, 8, peer=1), "peer 1, and the channel had 1"),
        (put(0, 0, 8, peer=-1), "the channel had 1 peers"),
        (put(4 * KIB - 7, 0, 8), "8 bytes at offset 4,089, which is outside the channel's buffer"),
        (put(0, 4 * KIB - 7, 8), r"outside the ticket of peer 0 \(decode\)"),
        (put(0, -8, 16), "outside the ticket"),
        (put(8, 8, -8), "outside the channel's buffer"),
        (put_signal(0, 0, 8, signal=2), "signal 2 of peer 0"),
        (put_signal(0, 0, 8, add=0), "adds 0"),
        (put_signal(0, 0, 8, add=65536), "adds 65536"),
        (wait(1, 0), "waits for signal 1, and the channel has 1"),
    ]
    tickets = receiver.ticket, receiver.runner.channel.signals_ticket
    for step, message in bad_steps:
        runner = sender.endpoint.run(Runner, sender.endpoint, sender.buffer, group, library_for(group))
        runner.channel.add_peer(*tickets, force_proxy=path != "stores")
        assert runner.run([[step, put_signal(0, 0, 8), flush(), wait(0, 0)]]) == [[0] * 4]
        with pytest.raises(ValueError, match=message):
            runner.channel.close()
    assert receiver.runner.run([[wait(0, 1, BRIEFLY)]]) == [[0]]
    with pytest.raises(crossdock.Timeout, match="signal 0 was still 0, not 1"):
        receiver.runner.channel.check()
    assert not receiver.buffer.differs_from(0)


@on_ways("block", "triton")
def test_a_revoke_fences_a_kernel_that_keeps_putting(connect):
    sender, receiver = connect(queue_depth=64)
    sender.runner.start([[put_until_refused(64 * KIB)]] * 2)
    assert receiver.runner.run([[wait(0, 4)]]) == [[1]]
    receiver.endpoint.revoke(receiver.ticket)
    receiver.buffer.fill(7)
    assert sender.runner.finish() == [[0]] * 2
    with pytest.raises(crossdock.AccessDenied, match=r"peer 0 \(decode\)"):
        sender.runner.channel.close()
    assert not receiver.buffer.differs_from(7)


@on_ways("triton", cpu_ways=CPU_WAYS[::2], gpu_ways=GPU_WAYS[:1])
def test_a_dead_peer_fails_the_puts_to_it(connect):
    sender, receiver = connect(queue_depth=64)
    sender.runner.start([[put_until_refused(KIB)]])
    assert receiver.runner.run([[wait(0, 4)]]) == [[1]]
    receiver.endpoint.process.kill()
    assert sender.runner.finish() == [[0]]
    with pytest.raises(crossdock.PeerLost, match=r"peer 0 \(decode\)"):
        sender.runner.channel.check()


@on_ways("block", "triton", cpu_ways=CPU_WAYS[2:], gpu_ways=GPU_WAYS[2:])
def test_a_frozen_peer_fails_a_put_that_finds_the_queue_full(connect):
    sender, receiver = connect(queue_depth=4, timeout=0.05)
    with receiver.endpoint.process.frozen():
        assert sender.runner.run([[put_until_refused(KIB)]]) == [[0]]
        with pytest.raises(crossdock.LimitExceeded, match="no room"):
            sender.runner.channel.check()


@on_ways("block", "triton", cpu_ways=CPU_WAYS[2:], gpu_ways=GPU_WAYS[2:])
def test_a_frozen_peer_fails_a_flush_at_its_deadline(connect):
    sender, receiver = connect()
    with receiver.endpoint.process.frozen():
        assert sender.runner.run([[put(0, 0, KIB), flush(BRIEFLY)]]) == [[1, 0]]
        with pytest.raises(crossdock.Timeout, match="flush"):
            sender.runner.channel.check()


@on_ways("block", "triton", cpu_ways=CPU_WAYS[:1], gpu_ways=GPU_WAYS[:1])
def test_calls_after_closing_move_nothing(connect):
    sender, receiver = connect()
    sender.runner.channel.close()
    assert sender.runner.run([[put_signal(0, 0, KIB), wait(0, 0), flush()]]) == [[0] * 3]
    assert not receiver.buffer.differs_from(0)


@on_ways(cpu_ways=CPU_WAYS[2:])
def test_a_close_that_ctrl_c_ends_can_be_repeated_and_loses_no_put(connect):
    sender, receiver = connect()
    with receiver.endpoint.process.frozen():
        assert sender.runner.run([[put(0, 0, 64 * KIB)]]) == [[1]]
        interrupt(sender.runner.channel.close)
    sender.runner.channel.close()
    assert not receiver.buffer.differs_from(SENT)


@on_ways(cpu_ways=CPU_WAYS[2:])
def test_threads_that_wait_for_room_outlast_the_channel(connect):
    sender, _ = connect(queue_depth=2, timeout=0.5)
    sender.runner.start([[put_until_refused(KIB)]] * 8)
    with contextlib.suppress(crossdock.Error):
        sender.runner.channel.close()
    assert sender.runner.finish() == [[0]] * 8


@on_ways("block", "triton", cpu_ways=[], gpu_ways=[("cuda-to-pinned", "stores")])
def test_a_signal_that_cannot_be_mapped_follows_the_stores_through_the_proxy(connect):
    sender, receiver = connect()
    receiver.runner.start([[wait(1, 1), copy(0, 32 * KIB, 32 * KIB)]])
    assert sender.runner.run([[put_signal(0, 0, 32 * KIB, 1), flush()]]) == [[1, 1]]
    assert receiver.runner.finish() == [[1, 1]]
    assert not receiver.buffer.differs_from(np.tile(SENT.take(32 * KIB), 2))
