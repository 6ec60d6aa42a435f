"""What happens to a region or a transfer when its Python handle is dropped."""

import weakref

import crossdock
import numpy as np
import pytest
from harness.cluster import connect_peers, grant
from harness.memory import MIB, RandomBytes
from harness.routes import MAPPED, TCP, on_main_routes, on_route
from harness.waiting import eventually, pause_briefly


def write_and_close(endpoint, buffer, remote, closed):
    endpoint.write(buffer.span, remote, notify=b"done")
    {"endpoint": endpoint, "region": buffer.region, "remote": remote}[closed].close()


@on_main_routes
@pytest.mark.parametrize("closed", ["endpoint", "region", "remote"])
def test_close_finishes_a_transfer_whose_handle_was_dropped(cluster, closed):
    pair = grant(cluster.holder(), cluster.owner(), 4 * MIB, local=RandomBytes(1), freeze_owner=True)
    closing = pair.holder.start(write_and_close, pair.holder, pair.local, pair.remote, closed)
    pause_briefly()
    pair.owner.process.thaw()
    closing.result(20)
    assert [notification.payload for notification in pair.owner.notifications()] == [b"done"]
    assert not pair.owned.differs_from(RandomBytes(1))


def write_and_exit(ticket, options):
    endpoint = crossdock.Endpoint(**options)
    endpoint.write(RandomBytes(1).take(4 * MIB), endpoint.open(ticket), notify=b"done")
    raise SystemExit


@on_route(TCP)
def test_exit_finishes_a_transfer_whose_handle_was_dropped(cluster):
    owner, process = cluster.owner(), cluster.process()
    buffer = owner.buffer(4 * MIB)
    process.send(write_and_exit, owner.export(buffer.span), cluster.options())
    assert owner.collect(1) == [b"done"]
    assert not buffer.differs_from(RandomBytes(1))
    assert process.exit_status() == 0


@on_route(TCP)
@pytest.mark.parametrize("closed", ["endpoint", "region", "remote"])
def test_close_raises_the_error_of_a_dropped_transfer_and_still_closes(cluster, closed):
    pair = grant(cluster.holder(timeout=cluster.short_timeout), cluster.owner(), MIB, freeze_owner=True)
    with pytest.raises(crossdock.Timeout, match="handle was dropped"):
        pair.holder.run(write_and_close, pair.holder, pair.local, pair.remote, closed)
    with pytest.raises(ValueError, match="closed"):
        pair.write()
    pair.holder.close()


def fail_unseen(endpoint, buffer, remote):
    endpoint.write(buffer.span, remote)
    assert eventually(lambda: endpoint.stats()["transfers"]["failed"] == 1)


def fail_and_see_one(endpoint, buffer, remote):
    transfers = [endpoint.write(buffer.span, remote) for _ in range(3)]
    assert eventually(lambda: endpoint.stats()["transfers"]["failed"] == 3)
    with pytest.raises(crossdock.AccessDenied):
        transfers[0].wait()


@on_route(MAPPED)
def test_close_raises_an_earlier_failure_only_if_the_user_never_learnt_of_it(cluster):
    owner = cluster.owner()
    unaware, aware = (grant(cluster.holder(), owner, 8, access="r") for _ in range(2))
    unaware.holder.run(fail_unseen, unaware.holder, unaware.local, unaware.remote)
    with pytest.raises(crossdock.AccessDenied, match="allows only reading"):
        unaware.holder.close()
    aware.holder.run(fail_and_see_one, aware.holder, aware.local, aware.remote)
    aware.holder.close()


@on_route(MAPPED)
def test_seeing_one_tickets_failure_does_not_hide_anothers(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    unseen, seen = (grant(holder, owner, 8, access=access) for access in "rw")
    holder.run(fail_unseen, holder, unseen.local, unseen.remote)
    with pytest.raises(crossdock.AccessDenied):
        seen.read().wait()
    with pytest.raises(crossdock.AccessDenied, match="allows only reading"):
        holder.close()


def notify_and_close(endpoint, peer):
    endpoint.notify(peer, b"goodbye")
    endpoint.close()


@on_route(TCP)
def test_a_last_notification_to_a_peer_that_has_gone_is_no_error(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    peer = connect_peers(holder, owner)
    owner.close()
    holder.run(notify_and_close, holder, peer)
    assert holder.stats()["transfers"]["failed"] == 1


def test_a_dropped_region_is_freed_with_its_last_span_and_ticket(endpoint):
    tensor = np.zeros(MIB, np.uint8)
    alive = weakref.ref(tensor)
    span = endpoint.register(tensor).blocks([3, 1], 4096)
    ticket = endpoint.export(span)
    del tensor, span
    assert endpoint.stats()["regions"] == 1
    assert alive() is not None
    endpoint.revoke(ticket)
    assert endpoint.stats()["regions"] == 0
    assert alive() is None


def export_a_view_of_a_dropped_allocation(endpoint, views):
    views.append(np.asarray(endpoint.allocate(MIB)))
    return endpoint.export(views[0])


def make_views():
    """A plain list would be copied to the test, but a subclass stays in the helper."""
    return type("Views", (list,), {})()


@on_route(MAPPED)
def test_a_dropped_allocation_stays_mapped_just_as_long_as_a_view_of_it_lives(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    views = owner.run(make_views)
    ticket = owner.run(export_a_view_of_a_dropped_allocation, owner, views)
    transfer = holder.write(holder.buffer(MIB).span, holder.open(ticket))
    transfer.wait()
    assert transfer.path == "mapped"
    owner.revoke(ticket)
    pause_briefly()
    assert holder.stats()["mappings"] == 1
    views.clear()
    assert eventually(lambda: owner.stats()["regions"] == 0 and holder.stats()["mappings"] == 0)
