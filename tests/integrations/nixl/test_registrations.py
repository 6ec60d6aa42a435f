"""A peer can reach memory for exactly as long as some registration covers that memory."""

import sys

import pytest
from harness.routes import TCP, on_route

from integrations.nixl.agent import (
    BLOCK,
    LAYER_BYTES,
    SLOTS,
    connected_pair,
    contents,
    error_name,
    on_host_and_gpu,
)

WHOLE, FRONT, INNER = (0, SLOTS), (0, 8), (2, 6)


def ranges(agent, *slots):
    """Returns NIXL's descriptors for these (start, stop) ranges of slots in the first layer."""
    found = [(agent.bases[0] + start * BLOCK, (stop - start) * BLOCK, 0, "") for start, stop in slots]
    return agent.nixl.get_reg_descs(found, agent.kind)


def register(agent, *slots):
    agent.nixl.register_memory(ranges(agent, *slots))


def deregister(agent, *slots):
    agent.nixl.deregister_memory(ranges(agent, *slots))


def call_in(agent, function, *args):
    return agent.process.run(function, agent, *args)


def assert_reads(decode, peer, slots):
    expected = contents(1)
    expected[[SLOTS + slot for slot in slots]] = contents(1 if peer == "decode" else 2)[slots]
    decode.fill(1)
    assert decode.move("READ", peer, [SLOTS + slot for slot in slots], slots, b"read") == "DONE"
    assert not decode.differs_from(expected)


@on_host_and_gpu
def test_a_range_that_is_registered_twice_is_reached_until_both_are_dropped(make_agent):
    decode, prefill = make_agent("decode", 1), make_agent("prefill", 2)
    call_in(prefill, register, WHOLE)
    decode.add(prefill.metadata())
    assert_reads(decode, "prefill", [3])
    call_in(prefill, deregister, WHOLE)
    assert_reads(decode, "prefill", [4])
    decode.add(prefill.metadata())
    call_in(prefill, deregister, WHOLE)
    assert decode.move("WRITE", "prefill", [3], [3]) == "nixlRemoteDisconnectError"
    assert not prefill.differs_from(contents(2))


@on_host_and_gpu
@pytest.mark.parametrize("other", [FRONT, INNER])
@pytest.mark.parametrize("drops_the_larger", [False, True])
def test_reads_go_on_through_whichever_range_still_covers_them(make_agent, other, drops_the_larger):
    decode, prefill = make_agent("decode", 1), make_agent("prefill", 2)
    call_in(prefill, register, other)
    decode.add(prefill.metadata())
    assert_reads(decode, "prefill", [3])
    call_in(prefill, deregister, WHOLE if drops_the_larger else other)
    for _ in range(2):
        assert_reads(decode, "prefill", [5, 2, 3])
    assert prefill.notifications(3) == [("decode", b"read")] * 3
    if not drops_the_larger:
        call_in(prefill, deregister, WHOLE)
    uncovered = [9 if drops_the_larger else 3]
    assert decode.move("WRITE", "prefill", uncovered, uncovered) == "nixlRemoteDisconnectError"
    assert not prefill.differs_from(contents(2))


@on_route(TCP)
def test_a_peer_need_not_know_the_range_that_covers_a_dropped_one(make_agent):
    decode, prefill = make_agent("decode", 1), make_agent("prefill", 2)
    call_in(prefill, deregister, WHOLE)
    call_in(prefill, register, FRONT)
    decode.add(prefill.metadata())
    call_in(prefill, register, WHOLE)
    call_in(prefill, deregister, FRONT)
    assert decode.write_ranges("prefill", [(0, 0, BLOCK)]) == "DONE"
    call_in(prefill, deregister, WHOLE)
    assert decode.write_ranges("prefill", [(0, 0, BLOCK)]) == "nixlRemoteDisconnectError"


@on_host_and_gpu
def test_prepared_lists_and_requests_outlive_a_registration_of_their_own_side(make_agent):
    decode, prefill = connected_pair(make_agent)
    assert_reads(decode, "decode", [3])
    request = decode.request("WRITE", "prefill", [3], [4])
    call_in(decode, register, FRONT)
    call_in(decode, deregister, WHOLE)
    assert decode.post(request) == "DONE"
    assert decode.move("WRITE", "prefill", [5], [6]) == "DONE"
    expected = contents(2)
    expected[[4, 6]] = contents(1)[[3, 5]]
    assert not prefill.differs_from(expected)
    assert_reads(decode, "decode", [3])
    assert (
        decode.process.run(error_name, decode.move, "WRITE", "prefill", [9], [9]) == "nixlInvalidParamError"
    )


@on_host_and_gpu
@pytest.mark.parametrize("registrations", [1, 2])
def test_deregistering_a_range_twice_at_once_fences_it_and_harms_nothing(make_agent, registrations):
    decode, prefill = make_agent("decode", 1), make_agent("prefill", 2)
    if registrations == 2:
        call_in(prefill, register, WHOLE)
    decode.add(prefill.metadata())
    call_in(prefill, deregister, WHOLE, WHOLE)
    assert decode.write_ranges("prefill", [(1, 0, LAYER_BYTES)]) == "DONE"
    prefill.fill(2)
    assert decode.write_ranges("prefill", [(0, 0, BLOCK)]) == "nixlRemoteDisconnectError"
    assert not prefill.differs_from(contents(2))
    prefill.process.send(sys.exit, 3)
    assert prefill.process.exit_status() == 3
