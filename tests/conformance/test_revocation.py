"""Promise 3: once `revoke` or `close` has returned, no access through the ticket is possible."""

import atexit

import crossdock
import pytest
from harness.cluster import connect_peers, grant
from harness.memory import KIB, MIB, RandomBytes
from harness.routes import CROSS_MEMORY, MAPPED, on_every_route, on_main_routes, on_routes
from harness.waiting import eventually, pause_briefly


@on_every_route
@pytest.mark.parametrize("how", ["revoke", "close"])
def test_no_byte_arrives_after_a_revoke_and_other_tickets_keep_working(cluster, how):
    holder, owner = cluster.holder(), cluster.owner()
    revoked, other = grant(holder, owner, 8 * MIB, local=1), grant(holder, owner, MIB, local=RandomBytes(1))
    traffic, bystander = revoked.keep_writing(), other.keep_writing()
    owner.revoke(revoked.ticket) if how == "revoke" else revoked.owned.region.close()
    revoked.owned.fill(7)

    assert isinstance(traffic.outcome(), crossdock.AccessDenied)
    assert bystander.stop() is None
    assert not revoked.owned.differs_from(7)
    assert not other.owned.differs_from(RandomBytes(1))
    with pytest.raises(crossdock.AccessDenied, match="revoked"):
        holder.read(holder.open(revoked.ticket), revoked.local.span).wait()


@on_main_routes
def test_a_reader_never_sees_what_was_stored_after_the_revoke(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 16 * MIB, owned=1)
    traffic = pair.keep_reading()
    pair.owner.revoke(pair.ticket)
    pair.owned.fill(7)
    assert isinstance(traffic.outcome(), crossdock.AccessDenied)
    assert not pair.local.contains(7)


@on_main_routes
@pytest.mark.parametrize("action", ["write", "read"])
def test_a_holder_frozen_in_mid_transfer_is_fenced_or_revoke_raises(cluster, route, action):
    pair = grant(cluster.holder(), cluster.owner(timeout=0.5), 16 * MIB, local=1, owned=1)
    traffic = pair.keep_writing() if action == "write" else pair.keep_reading()
    with pair.holder.process.frozen():
        fenced = pair.owner.revoke(pair.ticket, wait=False)
        pair.owner.run(crossdock.wait, [fenced])
        if fenced.error is None:
            pair.owned.fill(7)
        else:
            assert route.one_sided, "the owner needs nothing of a holder that sends messages"
            assert isinstance(fenced.error, crossdock.Timeout)
            assert "prefill" in str(fenced.error)

    assert isinstance(traffic.outcome(), crossdock.AccessDenied)
    pair.owner.revoke(pair.ticket)
    if fenced.error is None:
        pause_briefly()
        assert not pair.owned.differs_from(7)
        assert not pair.local.contains(7)


def freeze_in_mid_copy(holder, owner):
    """Returns a Grant whose holder is frozen in the middle of a copy, and whose ticket is being revoked."""
    for _ in range(20):
        pair = grant(holder, owner, 16 * MIB, local=1)
        traffic = pair.keep_writing()
        holder.process.freeze()
        if not owner.revoke(pair.ticket, wait=False).done():
            return pair
        holder.process.thaw()
        traffic.outcome()
    raise AssertionError("the holder was never caught inside a copy")


@on_routes(lambda route: route is MAPPED)
def test_an_owner_that_has_begun_to_close_is_lost_to_its_other_holders(cluster):
    owner = cluster.owner(timeout=0.3, transports=["shm", "tcp"])
    holders = [cluster.holder(transport, transports=[transport]) for transport in ("shm", "tcp")]
    pairs = [grant(holder, owner, KIB) for holder in holders]
    for pair in pairs:
        pair.write().wait()
    stranger = cluster.holder("stranger")
    freeze_in_mid_copy(cluster.holder(), owner)  # This keeps the owner from closing all the way.
    with pytest.raises(crossdock.Timeout):
        owner.close()

    transfers = [stranger.fetch_add(stranger.open(pairs[0].ticket)[:8], 1)]
    for pair in pairs:
        transfers += [pair.write(), pair.read(), pair.holder.fetch_add(pair.remote[:8], 1)]
        transfers.append(pair.holder.write(pair.local.span, pair.holder.open(pair.ticket)))
    for transfer in transfers:
        with pytest.raises(crossdock.PeerLost):
            transfer.wait()


@on_routes(lambda route: route in (MAPPED, CROSS_MEMORY))
@pytest.mark.parametrize("ending", ["resumes", "dies"])
def test_memory_is_kept_until_a_frozen_holders_copy_ends(cluster, ending):
    holder, owner = cluster.holder(), cluster.owner(timeout=0.3)
    bystander = cluster.holder("other")
    peer = connect_peers(bystander, owner)
    pair = freeze_in_mid_copy(holder, owner)
    for close in (pair.owned.region.close, owner.close):
        with pytest.raises(crossdock.Timeout, match="prefill"):
            close()
    assert owner.stats()["regions"] > 0
    with pytest.raises(crossdock.PeerLost, match="closing"):
        bystander.notify(peer, b"could never be read").wait()

    holder.process.thaw() if ending == "resumes" else holder.process.kill()
    owner.close()
    assert owner.stats()["regions"] == 0
    pair.owned.fill(7)
    pause_briefly()
    assert not pair.owned.differs_from(7)


@on_routes(lambda route: route is MAPPED)
def test_a_region_closed_after_a_forced_shutdown_raises_and_does_not_hang(cluster):
    holder, owner = cluster.holder(), cluster.owner(timeout=0.3)
    pair = freeze_in_mid_copy(holder, owner)
    owner.process.reusable = False
    owner.run(run_exit_handlers)
    with pytest.raises(crossdock.Timeout, match="prefill"):
        pair.owned.region.close()


@on_routes(lambda route: route is MAPPED)
@pytest.mark.parametrize("ending", ["stays frozen", "dies"])
def test_exit_waits_briefly_for_a_frozen_holders_copy_and_not_for_the_timeout(cluster, ending):
    holder, owner = cluster.holder(), cluster.owner(timeout=1e6)
    freeze_in_mid_copy(holder, owner)
    owner.process.reusable = False
    exiting = owner.start(run_exit_handlers)
    if ending == "dies":
        pause_briefly()
        holder.process.kill()
    exiting.result()
    assert (owner.stats()["regions"] > 0) == (ending == "stays frozen")


def run_exit_handlers():
    atexit._run_exitfuncs()


def serve_requests(endpoint, span, count):
    return [endpoint.export(span.blocks([n % 4], KIB)) for n in range(count)]


def use_tickets(endpoint, local, tickets):
    for ticket in tickets:
        with endpoint.open(ticket) as remote:
            endpoint.write(local, remote).wait()


@on_every_route
def test_a_ticket_for_each_request_registers_and_maps_nothing_anew(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 4 * KIB)
    pair.write().wait()

    def costs():
        holder, owner = pair.holder.stats(), pair.owner.stats()
        return (
            holder["mappings"],
            holder["registration_cache"]["misses"],
            owner["registration_cache"]["misses"],
        )

    before = costs()
    tickets = pair.owner.run(serve_requests, pair.owner, pair.owned.span, 100)
    pair.holder.run(use_tickets, pair.holder, pair.local.span[:KIB], tickets)
    for ticket in tickets:
        pair.owner.revoke(ticket)
    assert costs() == before
    assert pair.owner.stats()["tickets"] == 1


@on_every_route
def test_a_mapping_is_dropped_when_its_owner_closes_the_region(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB)
    pair.write().wait()
    pair.owned.region.close()
    assert eventually(lambda: pair.holder.stats()["mappings"] == 0)
