"""Reads and writes through the plugin, with peers that work, freeze, die and restart."""

import os
import sys
import time

import numpy as np
from harness.routes import CROSS_MEMORY, TCP, on_route
from harness.waiting import eventually, pause_briefly

from integrations.nixl.agent import (
    BLOCK,
    LAYER_BYTES,
    LAYERS,
    SLOTS,
    Agent,
    connected_pair,
    contents,
    error_name,
    on_host_and_gpu,
    with_log,
)

EVERY_BLOCK = list(range(LAYERS * SLOTS))


@on_host_and_gpu
def test_unordered_blocks_of_many_layers_are_read_and_written_and_notified(make_agent):
    decode, prefill = connected_pair(make_agent)
    ours, theirs = (np.random.default_rng(seed).permutation(LAYERS * SLOTS)[:500] for seed in range(2))
    here, there = contents(1), contents(2)
    assert decode.move("READ", "prefill", ours, theirs, b"read") == "DONE"
    here[ours] = there[theirs]
    assert decode.move("WRITE", "prefill", theirs, ours, b"\0written") == "DONE"
    there[ours] = here[theirs]
    decode.nixl.send_notif("prefill", b"alone")
    assert prefill.notifications(3) == [("decode", b"read"), ("decode", b"\0written"), ("decode", b"alone")]
    assert not decode.differs_from(here)
    assert not prefill.differs_from(there)


@on_host_and_gpu
def test_an_agent_copies_within_itself_and_notifies_itself(make_agent):
    agent, expected = make_agent("decode", 1), contents(1)
    assert agent.move("WRITE", "decode", [1, 300], [700, 5], b"copied") == "DONE"
    assert agent.move("READ", "decode", [2], [400]) == "DONE"
    agent.nixl.send_notif("decode", b"self")
    expected[[700, 5, 2]] = expected[[1, 300, 400]]
    assert not agent.differs_from(expected)
    assert agent.notifications(2) == [("decode", b"copied"), ("decode", b"self")]


@on_host_and_gpu
def test_a_request_can_be_posted_again_with_another_notification(make_agent):
    decode, prefill = connected_pair(make_agent)
    request = decode.request("READ", "prefill", EVERY_BLOCK, EVERY_BLOCK)
    for seed in range(3, 6):
        prefill.fill(seed)
        assert decode.post(request, b"%d" % seed) == "DONE"
        assert not decode.differs_from(contents(seed))
    assert [notification for _, notification in prefill.notifications(3)] == [b"3", b"4", b"5"]


@on_host_and_gpu
def test_two_threads_may_call_at_once(make_agent):
    decode, prefill = connected_pair(make_agent)
    assert decode.move_in_threads("prefill", 20)
    expected = contents(1)
    expected[::2] = contents(2)[::2]
    assert not decode.differs_from(expected)
    assert not prefill.differs_from(expected)
    assert sorted(notification for _, notification in prefill.notifications(40)) == [b"0"] * 20 + [b"1"] * 20


@on_host_and_gpu
def test_sglangs_pattern_of_writes_works_before_and_after_a_peer_restarts(make_agent):
    decode, prefill = connected_pair(make_agent)
    ranges = [(2, 0, 5 * BLOCK), (0, 77, 1), (2, LAYER_BYTES - 999, 999), (1, BLOCK, 3 * BLOCK)]
    expected = contents(2).reshape(LAYERS, -1)
    for layer, start, length in ranges:
        expected[layer, start : start + length] = contents(1).reshape(LAYERS, -1)[
            layer, start : start + length
        ]
    decode.add(prefill.metadata())
    assert decode.write_ranges("prefill", ranges) == "DONE"
    assert not prefill.differs_from(expected)

    prefill.process.kill()
    assert decode.write_ranges("prefill", ranges) == "nixlRemoteDisconnectError"
    restarted = make_agent("prefill", 2)
    # With any backend, NIXL 1.5 keeps the old agent of that name until it is removed.
    decode.nixl.remove_remote_agent("prefill")
    decode.add(restarted.metadata())
    assert decode.write_ranges("prefill", ranges) == "DONE"
    assert not restarted.differs_from(expected)
    assert restarted.nixl.get_new_notifs() == {}


@on_host_and_gpu
def test_a_peer_can_be_removed_and_added_again(make_agent):
    decode, prefill = connected_pair(make_agent)
    for seed in (3, 4):
        prefill.fill(seed)
        assert decode.move("READ", "prefill", EVERY_BLOCK, EVERY_BLOCK, b"read") == "DONE"
        assert not decode.differs_from(contents(seed))
        decode.prepared["prefill"].release()
        decode.nixl.remove_remote_agent("prefill")
        decode.add(prefill.metadata())
    assert len(prefill.notifications(2)) == 2


@on_host_and_gpu
def test_a_post_never_blocks_and_a_released_read_from_a_frozen_peer_writes_nothing(make_agent, route):
    decode, prefill = connected_pair(make_agent)
    assert decode.move("READ", "prefill", [0], [0]) == "DONE"
    with prefill.process.frozen():
        request = decode.request("READ", "prefill", EVERY_BLOCK, EVERY_BLOCK, b"never")
        assert decode.nixl.transfer(request) == "PROC"
        request.release()
        decode.fill(7)
    assert decode.move("WRITE", "prefill", [0], [0]) == "DONE"
    pause_briefly()
    assert not decode.differs_from(contents(7))


@on_host_and_gpu
def test_a_frozen_peer_fails_the_request_and_the_log_names_it(make_agent, cluster):
    decode, prefill = connected_pair(make_agent, timeout=str(cluster.short_timeout))
    with prefill.process.frozen():
        state, log = decode.process.run(with_log, decode.move, "READ", "prefill", [1], [1], b"read")
    assert state == "nixlBackendError"
    assert "read from prefill" in log
    assert "made no progress" in log
    assert decode.move("READ", "prefill", [1], [1]) == "DONE"


@on_host_and_gpu
def test_deregistered_memory_is_not_reached(make_agent):
    decode, prefill = connected_pair(make_agent)
    assert decode.move("READ", "prefill", [0], [0]) == "DONE"
    prefill.nixl.deregister_memory(prefill.registered)
    assert decode.move("WRITE", "prefill", EVERY_BLOCK, EVERY_BLOCK, b"never") == "nixlRemoteDisconnectError"
    assert not prefill.differs_from(contents(2))
    assert prefill.nixl.get_new_notifs() == {}


def keep_writing(agent):
    blocks = EVERY_BLOCK * 20
    while agent.move("WRITE", "prefill", blocks, blocks) == "DONE":
        pass


def deregister_and_refill(agent):
    agent.nixl.deregister_memory(agent.registered)
    agent.fill(7)


@on_route(CROSS_MEMORY)
def test_deregistering_waits_for_a_peer_that_is_frozen_in_mid_write(make_agent):
    for _ in range(20):
        decode, prefill = make_agent("decode", 1), make_agent("prefill", 2, timeout="0.1")
        decode.add(prefill.metadata())
        writing = decode.process.start(keep_writing, decode)
        assert eventually(lambda prefill=prefill: not prefill.differs_from(contents(1)))
        with decode.process.frozen():
            deregistering = prefill.process.start(deregister_and_refill, prefill)
            time.sleep(0.5)
            caught_in_a_copy = not deregistering.done()
        deregistering.result()
        writing.result()
        assert not prefill.differs_from(contents(7))
        if caught_in_a_copy:
            return
    raise AssertionError("the writer was never caught inside a copy")


@on_route(TCP)
def test_a_peer_that_has_restarted_on_the_same_port_is_a_disconnect(make_agent):
    decode, prefill = make_agent("decode"), make_agent("prefill", listen="127.0.0.1:7711")
    decode.add(prefill.metadata())
    prefill.process.kill()
    make_agent("prefill", listen="127.0.0.1:7711")
    assert decode.move("READ", "prefill", [0], [0]) == "nixlRemoteDisconnectError"


@on_route(CROSS_MEMORY)
def test_a_bad_parameter_fails_the_backend_and_is_named(make_agent, cluster, route):
    error, log = cluster.process().run(
        with_log, error_name, Agent, "decode", route.local, 0, {"threads": "many"}
    )
    assert error == "nixlBackendError"
    assert "threads is 'many'" in log


@on_route(CROSS_MEMORY)
def test_the_engines_threads_leave_the_core_of_a_pinned_caller(make_agent, cluster):
    cores, process = os.sched_getaffinity(0), cluster.process()
    process.reusable = False
    os.sched_setaffinity(process.pid, {max(cores)})
    make_agent("decode", process=process)
    assert eventually(lambda: len(process.engine_threads()) > 2)
    assert all(os.sched_getaffinity(int(thread.name)) >= cores for thread in process.engine_threads())
    assert os.sched_getaffinity(process.pid) == {max(cores)}


@on_route(TCP)
def test_an_idle_agent_sleeps(make_agent):
    decode, prefill = connected_pair(make_agent)
    assert decode.move("READ", "prefill", EVERY_BLOCK, EVERY_BLOCK, b"read") == "DONE"

    def asleep():
        before = [agent.process.engine_wakeups() for agent in (decode, prefill)]
        time.sleep(0.3)
        return before == [agent.process.engine_wakeups() for agent in (decode, prefill)]

    assert eventually(asleep)


@on_host_and_gpu
def test_both_sides_exit_cleanly_with_a_request_in_flight(make_agent):
    decode, prefill = connected_pair(make_agent)
    decode.nixl.transfer(decode.request("READ", "prefill", EVERY_BLOCK, EVERY_BLOCK, b"read"))
    for agent in (prefill, decode):
        agent.process.send(sys.exit, 3)
        assert agent.process.exit_status() == 3
