"""The host side of a device channel."""

import ast
import gc
import weakref
from pathlib import Path

import crossdock
import numpy as np
import pytest
from crossdock.device import DeviceChannel
from harness.waiting import eventually


@pytest.mark.parametrize(
    "options", [{"signals": 0}, {"signals": 65537}, {"signals": 1 << 32}, {"queue_depth": 0}, {"timeout": 0}]
)
def test_an_option_out_of_range_is_named(endpoint, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DeviceChannel(endpoint, np.zeros(8), **options)


def test_a_refused_peer_takes_no_number(endpoint):
    memory = endpoint.allocate(64)
    ticket, revoked = endpoint.export(memory), endpoint.export(memory)
    endpoint.revoke(revoked)
    with DeviceChannel(endpoint, np.zeros(8)) as channel:
        with pytest.raises(ValueError, match="signals_ticket"):
            channel.add_peer(ticket, ticket)
        with pytest.raises(ValueError, match="contiguous"):
            channel.add_peer(endpoint.export(memory.blocks([2, 0], 8)))
        with pytest.raises(crossdock.AccessDenied):
            channel.add_peer(revoked)
        with pytest.raises(crossdock.AccessDenied):
            channel.add_peer(endpoint.export(memory, "r"))
        assert [channel.add_peer(ticket), channel.add_peer(endpoint.export(memory, "w"))] == [0, 1]
        assert [channel.path(0), channel.path(1)] == ["stores", "transfers"]
        with pytest.raises(ValueError, match="no peer 2"):
            channel.path(2)
    with pytest.raises(ValueError, match="closed"):
        channel.check()


@pytest.mark.parametrize("closes", [True, False])
def test_a_channel_that_is_closed_or_dropped_releases_its_buffer_and_tickets(endpoint, closes):
    buffer = np.zeros(8)
    released = weakref.ref(buffer)
    channel = DeviceChannel(endpoint, buffer)
    channel.add_peer(endpoint.export(endpoint.allocate(64)), channel.signals_ticket)
    if closes:
        channel.close()
    else:
        del channel
    del buffer
    gc.collect()
    assert eventually(lambda: endpoint.stats()["tickets"] == 1 and released() is None)


def test_closing_the_endpoint_first_ends_the_channels_loans():
    with crossdock.Endpoint(listen="127.0.0.1") as endpoint:
        channel = DeviceChannel(endpoint, np.zeros(8))
        channel.add_peer(endpoint.export(endpoint.allocate(64)), channel.signals_ticket)
    with pytest.raises(ValueError, match="closed"):
        channel.add_peer(channel.signals_ticket)
    channel.close()


def test_tritons_calls_ask_for_exactly_the_numbers_that_the_engine_gives():
    """Triton isn't installed where there is no GPU, so this reads the source."""
    tree = ast.parse(Path(crossdock.device.__file__).with_name("_triton_protocol.py").read_text())
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    asked = {call.args[0].value for call in calls if ast.unparse(call.func) == "_number"}
    assert asked == set(crossdock._native.DEVICE_PROTOCOL)
