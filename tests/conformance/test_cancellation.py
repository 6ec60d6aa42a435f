"""Promise 2: once a transfer has ended, even by cancellation, the engine never touches its memory."""

import asyncio
import threading
import time

import crossdock
import pytest
from harness.cluster import connect_peers, grant, succeeds
from harness.in_helper import time_out_a_write
from harness.memory import KIB, MIB, RandomBytes, bare_tensor, store
from harness.routes import TCP_NAMESPACES, on_every_route, on_main_routes, on_route, on_routes
from harness.waiting import eventually, pause_briefly

on_message_routes = on_routes(lambda route: not route.one_sided and not route.variant)


def cancel_soon_and_refill(endpoint, remote, buffer, delay):
    transfer = endpoint.read(remote, buffer.span)
    time.sleep(delay)
    cancelled = transfer.cancel()
    assert transfer.done()
    buffer.fill(7)
    assert isinstance(transfer.error, crossdock.Cancelled) if cancelled else transfer.error is None


@on_every_route
def test_no_byte_arrives_after_a_cancel(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 32 * MIB, owned=1)
    pair.read().wait()
    for delay in (0, 0.0003, 0.002):
        pair.holder.run(cancel_soon_and_refill, pair.holder, pair.remote, pair.local, delay)
        pair.holder.read(pair.remote[:MIB], pair.holder.buffer(MIB).span).wait()
        assert not pair.local.differs_from(7)


@on_message_routes
def test_a_cancelled_read_from_a_frozen_peer_writes_nothing_later_and_fails_no_other(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    first, other = (grant(holder, owner, 16 * MIB, owned=RandomBytes(n)) for n in range(2))
    first.read().wait()
    with owner.process.frozen():
        cancelled, kept = first.read(), other.read()
        pause_briefly()
        assert cancelled.cancel()
        assert not cancelled.cancel()
        first.local.fill(7)
    kept.wait()
    pause_briefly()
    assert not first.local.differs_from(7)
    assert not other.local.differs_from(RandomBytes(1))


@on_message_routes
def test_a_cancel_that_does_not_wait_ends_the_transfer_soon(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 16 * MIB, owned=1)
    pair.read().wait()
    with pair.owner.process.frozen():
        transfer = pair.read()
        assert transfer.cancel(wait=False)
        assert not transfer.cancel(wait=False)
        assert eventually(transfer.done)
        pair.local.fill(7)
    pause_briefly()
    assert isinstance(transfer.error, crossdock.Cancelled)
    assert not pair.local.differs_from(7)


@on_message_routes
def test_a_write_cancelled_in_mid_message_never_sends_the_reused_source(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    first, other = (
        grant(holder, owner, 32 * MIB, local=1),
        grant(holder, owner, 4 * MIB, local=RandomBytes(1)),
    )
    first.write().wait()
    with owner.process.frozen():
        cancelled, kept = first.write(), other.write()
        pause_briefly()
        assert cancelled.cancel()
        first.local.fill(7)
    kept.wait()
    pause_briefly()
    assert not first.owned.contains(7)
    assert not other.owned.differs_from(RandomBytes(1))


@on_message_routes
@pytest.mark.parametrize("how", ["deadline", "cancel"])
def test_a_failed_write_never_overwrites_a_later_one(cluster, how):
    holder = cluster.holder(timeout=cluster.short_timeout)
    pair = grant(holder, cluster.owner(), 8 * MIB, local=1)
    newer = holder.buffer(KIB, 2)
    pair.write().wait()
    with pair.owner.process.frozen():
        old = pair.write()
        if how == "cancel":
            pause_briefly()
            old.cancel()
        with pytest.raises(crossdock.Timeout if how == "deadline" else crossdock.Cancelled):
            old.wait()
        new = holder.write(newer.span, pair.remote[:KIB])  # A small write takes another connection.
    new.wait()
    pause_briefly()
    assert not pair.owned.differs_from(2, 0, KIB)


@on_route(TCP_NAMESPACES)
def test_a_write_held_in_the_network_is_dropped_once_a_later_one_has_succeeded(cluster):
    holder = cluster.holder(timeout=3)
    owner, relay = cluster.relayed_owner(holder)
    pair = grant(holder, owner, MIB, local=1)
    pair.write().wait()
    relay.hold("listener")
    with pytest.raises(crossdock.Timeout):
        holder.run(time_out_a_write, holder, pair.local.span, pair.remote)

    pair.local.fill(2)
    assert eventually(lambda: succeeds(pair.write()))
    relay.release("listener")
    pause_briefly()
    assert not pair.owned.differs_from(2)


@on_main_routes
def test_a_wait_that_times_out_cancels_the_transfer(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB, local=1, freeze_owner=True)
    transfer = pair.write()
    ended, pending = pair.holder.run(crossdock.wait, [transfer], 0.01)
    assert (len(ended), len(pending), transfer.done(), transfer.error) == (0, 1, False, None)
    with pytest.raises(TimeoutError, match="decode"):
        transfer.wait(timeout=0.05)
    assert transfer.done()
    pair.owner.process.thaw()
    pair.holder.read(pair.remote[:8], pair.holder.buffer(8).span).wait()
    assert not pair.owned.differs_from(0)


@on_routes(lambda route: route.name in ("shm-mapped", "tcp-ipv4"))
def test_ctrl_c_cancels_the_transfer(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB, freeze_owner=True)
    transfer = pair.write()
    wait = transfer.wait
    pair.holder.process.send(wait)
    pause_briefly()
    pair.holder.process.interrupt()
    with pytest.raises(KeyboardInterrupt):
        pair.holder.process.receive()
    assert isinstance(transfer.error, crossdock.Cancelled)


def write_and_give_up(endpoint, local, remote, seconds):
    async def main():
        transfer = endpoint.write(local, remote)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(transfer, seconds)
        return transfer

    return asyncio.run(main())


def await_together(endpoint, local, remote):
    async def main():
        await asyncio.gather(*(endpoint.write(local, remote[8:]) for _ in range(20)))
        return await endpoint.fetch_add(remote[:8], 5), await endpoint.fetch_add(remote[:8], 0)

    return asyncio.run(main())


@on_main_routes
def test_a_transfer_can_be_awaited_and_is_cancelled_with_its_task(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB + 8, local=1, freeze_owner=True)
    for seconds in (0.05, 0):  # With 0, the task is cancelled before its first step.
        transfer = pair.holder.run(write_and_give_up, pair.holder, pair.local.span, pair.remote, seconds)
        assert isinstance(transfer.error, crossdock.Cancelled)

    pair.owner.process.thaw()
    assert pair.holder.run(await_together, pair.holder, pair.local.span[8:], pair.remote) == (0, 5)
    assert not pair.owned.differs_from(1, 8)


@on_main_routes
@pytest.mark.parametrize("closed", ["region", "remote", "endpoint"])
def test_closing_cancels_the_transfers_that_use_it(cluster, closed):
    pair = grant(cluster.holder(), cluster.owner(), MIB, freeze_owner=True)
    transfer = pair.read()
    {"region": pair.local.region, "remote": pair.remote, "endpoint": pair.holder}[closed].close()
    assert isinstance(transfer.error, crossdock.Cancelled)
    with pytest.raises(ValueError, match="closed"):
        pair.read()


def notify_and_close_twice(endpoint, peer):
    """Returns the seconds until the second `close` returned."""
    began = time.monotonic()
    held = endpoint.notify(peer, b"last words")
    first = threading.Thread(target=endpoint.close)
    first.start()
    assert eventually(lambda: endpoint.closed)
    endpoint.close()
    seconds = time.monotonic() - began
    first.join()
    assert isinstance(held.error, crossdock.Cancelled)
    return seconds


@on_route(TCP_NAMESPACES)
def test_a_concurrent_close_also_waits_one_second_for_a_notification(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    peer = connect_peers(holder, owner)
    with owner.process.frozen():
        assert holder.run(notify_and_close_twice, holder, peer) >= 1


def write_and_drop_tensor(endpoint, memory, remote, nbytes):
    tensor = bare_tensor(memory, nbytes)
    store(tensor, RandomBytes(3))
    endpoint.write(tensor, remote, notify=b"sent")
    del tensor
    store(bare_tensor(memory, nbytes), 0)  # This would reuse the address if the tensor had been freed.


@on_main_routes
def test_a_transfer_whose_handle_was_dropped_keeps_its_tensor_and_finishes(cluster, route):
    pair = grant(cluster.holder(), cluster.owner(), 4 * MIB, freeze_owner=True)
    pair.holder.run(write_and_drop_tensor, pair.holder, route.local, pair.remote, 4 * MIB)
    pair.owner.process.thaw()
    assert pair.owner.collect(1) == [b"sent"]
    assert not pair.owned.differs_from(RandomBytes(3))
