"""Ctrl-C ends every wait for a frozen peer, and the call can then be repeated."""

import pytest
from harness.cluster import grant
from harness.memory import MIB
from harness.process import REPLY_SECONDS
from harness.routes import MAPPED, TCP, on_routes
from harness.waiting import pause_briefly

on_two_routes = on_routes(lambda route: route in (MAPPED, TCP))


def post_and_drop(endpoint, span, remote):
    endpoint.write(span, remote)


def interrupt(call):
    call.process.send(call)
    pause_briefly()
    call.process.interrupt()
    with pytest.raises(KeyboardInterrupt):
        call.process.receive()


def with_frozen_owner(cluster):
    """The holder's timeout outlasts the test's wait for a reply, so only Ctrl-C can end the call."""
    return grant(cluster.holder(timeout=2 * REPLY_SECONDS), cluster.owner(), MIB, local=1, freeze_owner=True)


@on_two_routes
@pytest.mark.parametrize("closed", ["endpoint", "region", "remote"])
def test_ctrl_c_interrupts_close(cluster, closed):
    pair = with_frozen_owner(cluster)
    region = pair.holder.register(b"\1" * MIB)
    pair.holder.run(post_and_drop, pair.holder, region, pair.remote)
    close = {"endpoint": pair.holder, "region": region, "remote": pair.remote}[closed].close
    interrupt(close)
    pair.owner.process.thaw()
    close()
    assert not pair.owned.differs_from(1)


@on_two_routes
def test_ctrl_c_interrupts_explain(cluster):
    pair = with_frozen_owner(cluster)
    interrupt(pair.remote.peer.explain)
    pair.owner.process.thaw()
    assert cluster.route.transport in pair.remote.peer.explain()
