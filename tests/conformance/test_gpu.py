"""Promise 7: transfers are ordered after GPU work. Also the other cases that need GPU memory."""

import threading
import time

import crossdock
import pytest
from harness.cluster import grant
from harness.memory import KIB, MIB, Memory, RandomBytes, bare_tensor, difference, load
from harness.routes import CUDA_NAMESPACES, NCCL, on_route, on_routes
from harness.waiting import MAX_WAIT, eventually, pause_briefly

from_gpu = on_routes(lambda route: route.local.on_device and route.name != "cuda-allocated")
to_gpu = on_routes(lambda route: route.remote.on_device and route.name != "cuda-allocated")
between_torch_tensors = on_routes(lambda route: route.name in ("cuda-legacy", "cuda-expandable"))
on_legacy = on_routes(lambda route: route.name == "cuda-legacy")

SLOW_CYCLES = 600_000_000  # About a third of a second.


def fill_slowly(tensor, value):
    import torch

    torch.cuda._sleep(SLOW_CYCLES)
    tensor.fill_(value)


def write_behind_a_slow_fill(endpoint, buffer, remote, ordering):
    import torch

    side = torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.current_stream() if ordering == "default stream" else side):
        fill_slowly(buffer.tensor, 9)
        event = torch.cuda.Event()
        event.record()
        if ordering in ("default stream", "current stream"):
            transfer = endpoint.write(buffer.span, remote)
    if ordering in ("event", "stream"):
        transfer = endpoint.write(buffer.span, remote, after=event if ordering == "event" else side)
    assert not event.query(), "posting blocked the host"
    transfer.wait()


@from_gpu
def test_a_transfer_starts_after_the_work_before_it(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB)
    pair.write().wait()
    for ordering in ("default stream", "current stream", "event", "stream"):
        pair.local.fill(1)
        pair.owned.fill(0)
        pair.holder.run(write_behind_a_slow_fill, pair.holder, pair.local, pair.remote, ordering)
        assert not pair.owned.differs_from(9), ordering


def record_again(event):
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        event.record()
    event.synchronize()


def order_by_an_event_that_is_recorded_again(post, buffer, *args):
    import torch

    event = torch.cuda.Event()
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        fill_slowly(buffer.tensor, 9)
        event.record()
    result = post(buffer.span, *args, after=event)
    record_again(event)
    return result


@on_routes(lambda route: route.name in ("cuda-legacy", "cuda-over-tcp"))
def test_an_event_counts_as_it_was_recorded_at_the_call(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB, local=1)
    holder, owner = pair.holder, pair.owner
    pair.write().wait()
    holder.run(order_by_an_event_that_is_recorded_again, holder.write, pair.local, pair.remote).wait()
    assert not pair.owned.differs_from(9)

    pair.local.fill(1)
    pair.owned.fill(1)
    ticket = owner.run(order_by_an_event_that_is_recorded_again, owner.export, pair.owned)
    holder.read(holder.open(ticket), pair.local.span).wait()
    assert not pair.local.differs_from(9)


def write_layer_by_layer(endpoint, span, remote):
    import torch

    transfers, events = [], [torch.cuda.Event() for _ in range(40)]
    for layer, event in enumerate(events):
        torch.cuda._sleep(5 * SLOW_CYCLES if layer == 30 else SLOW_CYCLES // 1000)
        event.record()
        transfers.append(endpoint.write(span, remote, after=event))
    crossdock.wait(transfers[:30])
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES // 100)
        early = torch.cuda.Event()
        early.record()
    endpoint.write(span, remote, after=early).wait()
    assert not events[30].query()
    for transfer in transfers:
        transfer.wait()


@on_legacy
def test_a_late_event_does_not_hold_up_the_transfers_of_earlier_ones(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB)
    pair.write().wait()
    pair.holder.run(write_layer_by_layer, pair.holder, pair.local.span, pair.remote)


def write_past_slow_work(endpoint, span, remote):
    import torch

    torch.cuda._sleep(5 * SLOW_CYCLES)
    held = endpoint.write(span, remote)
    endpoint.write(span, remote, after=False).wait()
    assert not torch.cuda.current_stream().query()
    held.wait()  # The timeout counts from when the data was ready.


@on_legacy
def test_after_false_does_not_wait_and_waiting_for_the_gpu_is_no_timeout(cluster):
    pair = grant(cluster.holder(timeout=1), cluster.owner(), MIB)
    assert eventually(lambda: pair.holder.run(crossdock.wait, [pair.write()])[0][0].error is None)
    pair.holder.run(write_past_slow_work, pair.holder, pair.local.span, pair.remote)


def export_behind_a_slow_memset(endpoint, buffer):
    fill_slowly(buffer.tensor, 0)
    return endpoint.export(buffer.span)


@to_gpu
def test_an_export_orders_the_owners_queued_work_before_any_access(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB, local=RandomBytes(1))
    pair.write().wait()
    ticket = pair.owner.run(export_behind_a_slow_memset, pair.owner, pair.owned)
    pair.holder.write(pair.local.span, pair.holder.open(ticket)).wait()
    assert not pair.owned.differs_from(RandomBytes(1))


def capture_during_transfers(endpoint, buffer, ticket, mode="global"):
    """While this thread captures a graph, another connects to the peer, maps its memory and copies."""
    import torch

    failures = []

    def traffic():
        try:
            with endpoint.allocate(MIB, "cuda:0") as extra:
                endpoint.write([buffer.span[KIB:], extra[:KIB]], endpoint.open(ticket), after=False).wait()
                endpoint.fetch_add(endpoint.open(ticket)[:8], 0).wait()
        except Exception as error:
            failures.append(error)

    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        counter += 1
        thread = threading.Thread(target=traffic)
        thread.start()
        thread.join()
        with pytest.raises(ValueError, match="capturing"):
            endpoint.write(buffer.span, endpoint.open(ticket))
        counter += 1
    graph.replay()
    assert not failures
    return counter.item()


@from_gpu
def test_the_engine_does_not_invalidate_a_graph_capture(cluster, route):
    holder, owner = cluster.holder(), cluster.owner()
    local, owned = holder.buffer(4 * MIB, 3), owner.buffer(4 * MIB)
    if route is NCCL:
        # NCCL makes its communicator on its own threads, which a global capture forbids.
        assert (
            holder.run(capture_during_transfers, holder, local, owner.export(owned.span), "thread_local") == 2
        )
    assert holder.run(capture_during_transfers, holder, local, owner.export(owned.span)) == 2
    assert not owned.differs_from(3, 0, 4 * MIB - KIB)


class Exporter:
    """Holds the only reference to an unregistered tensor."""

    def __init__(self, endpoint, nbytes):
        self._endpoint = endpoint
        self._tensor = bare_tensor(Memory.TORCH_CUDA, nbytes)

    def export(self):
        return self._endpoint.export(self._tensor)

    def free(self):
        import torch

        del self._tensor
        torch.cuda.empty_cache()


@between_torch_tensors
def test_a_peer_unmaps_a_tensor_once_it_is_freed_and_not_between_tickets(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    local, exporter = holder.buffer(MIB), owner.run(Exporter, owner, 256 * MIB)
    for pause in (0, 1.5, 0):
        ticket = exporter.export()
        holder.write(local.span, holder.open(ticket)[:MIB]).wait()
        owner.revoke(ticket)
        time.sleep(pause)
    assert holder.stats()["transports"]["cuda_ipc"]["route_cache"]["misses"] == 1
    assert holder.stats()["mappings"] == 1
    exporter.free()
    assert eventually(lambda: holder.stats()["mappings"] == 0)
    assert owner.stats()["registration_cache"]["entries"] == 0


class AdjacentTensors:
    """Two small registered tensors in one CUDA allocation."""

    def __init__(self, endpoint):
        self.whole = bare_tensor(Memory.TORCH_CUDA, 8 * KIB)
        self.first, self.second = (
            endpoint.register(self.whole[512:1536]),
            endpoint.register(self.whole[4099:5123]),
        )

    def differs(self, contents):
        whole = load(self.whole)
        return difference(whole[4099:5123], contents) or whole[1536:4099].any() or whole[5123:].any()


@between_torch_tensors
def test_closing_one_tensor_of_an_allocation_leaves_the_other_working(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    tensors, local = owner.run(AdjacentTensors, owner), holder.buffer(KIB, RandomBytes(1))
    first, second = (holder.open(owner.export(region)) for region in (tensors.first, tensors.second))
    holder.write(local.span, first).wait()
    tensors.first.close()
    holder.write(local.span, second).wait()
    assert not tensors.differs(RandomBytes(1))
    assert holder.stats()["mappings"] == 1
    assert holder.warnings() == []


@between_torch_tensors
def test_a_tensor_of_very_many_physical_pieces_is_mapped(cluster):
    nbytes = 1500 * MIB  # This is over 64 pieces of 20 MiB, and one message carries 64 descriptors.
    pair = grant(cluster.holder(), cluster.owner(), nbytes, local=5)
    transfer = pair.write()
    transfer.wait()
    assert transfer.transport == "cuda_ipc"
    assert pair.owner.run(count_equal, pair.owned.tensor, 5) == nbytes


def count_equal(tensor, value):
    return int((tensor == value).sum())


def write_bare_tensors(endpoint, remote):
    tensors = [bare_tensor(Memory.TORCH_CUDA, 32 * MIB) for _ in range(3)]
    for index in (0, 0, 1, 0, 2, 0, 1):
        endpoint.write(tensors[index][:KIB], remote).wait()
    return endpoint.stats()["registration_cache"]


@on_legacy
def test_the_cache_evicts_the_least_recently_used_under_its_cap(cluster):
    process = cluster.process(Memory.TORCH_CUDA)
    process.run(empty_torchs_cache)
    holder = cluster.holder(
        process=process, environment={"CROSSDOCK_REGISTRATION_CACHE_BYTES": str(64 * MIB)}
    )
    owner = cluster.owner()
    cache = holder.run(write_bare_tensors, holder, holder.open(owner.export(owner.buffer(KIB).span)))
    assert cache == {"hits": 3, "misses": 4, "evictions": 2, "entries": 2, "bytes": 64 * MIB}


def empty_torchs_cache():
    import torch

    torch.cuda.empty_cache()


@on_routes(lambda route: route.name in ("cuda-legacy", "cuda-over-tcp", "nccl"))
def test_the_smallest_resources_still_carry_both_directions_at_once(cluster):
    small = {
        "CROSSDOCK_STAGING_BYTES": str(4 * MIB),
        "CROSSDOCK_CUDA_MAX_SMS": "1",
        "CROSSDOCK_QUEUE_DEPTH": "1",
    }
    left, right = cluster.holder(environment=small), cluster.owner(environment=small)
    pairs = [
        grant(*sides, 32 * MIB, local=RandomBytes(n))
        for n, sides in enumerate([(left, right), (right, left)])
    ]
    for transfer in [pair.write() for pair in pairs]:
        transfer.wait()
    for n, pair in enumerate(pairs):
        assert not pair.owned.differs_from(RandomBytes(n))


@on_routes(lambda route: route.name == "cuda-over-tcp")
@pytest.mark.parametrize("action", ["write", "read"])
def test_a_frozen_peer_does_not_block_the_staging_buffers_of_others(cluster, action):
    holder = cluster.holder(environment={"CROSSDOCK_STAGING_BYTES": str(4 * MIB)})
    slow, other = (
        grant(holder, cluster.owner(name), 32 * MIB, local=RandomBytes(1), owned=RandomBytes(2))
        for name in ("slow", "other")
    )
    traffic = slow.keep_writing() if action == "write" else slow.keep_reading()
    for _ in range(3):
        with slow.owner.process.frozen():
            pause_briefly()
            getattr(other, action)().wait(timeout=MAX_WAIT / 2)
        pause_briefly()
    assert traffic.stop() is None
    for pair in (slow, other):
        assert not (
            pair.owned.differs_from(RandomBytes(1))
            if action == "write"
            else pair.local.differs_from(RandomBytes(2))
        )


def pinned_by_torch(nbytes):
    import torch

    return torch.zeros(nbytes, dtype=torch.uint8).pin_memory()


@on_legacy
def test_memory_that_torch_has_pinned_is_reached_by_the_kernel(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB, owned=RandomBytes(1))
    pinned = pair.holder.run(pinned_by_torch, MIB)
    transfer = pair.holder.read(pair.remote, pinned)
    transfer.wait()
    assert transfer.path == "kernel"
    assert not difference(pinned.numpy().copy(), RandomBytes(1))


@on_routes(lambda route: route is CUDA_NAMESPACES)
def test_revoke_waits_for_the_reply_of_a_holder_that_has_no_control_page(cluster):
    pair = grant(cluster.holder(), cluster.owner(timeout=1), MIB)
    pair.write().wait()
    with pair.holder.process.frozen(), pytest.raises(crossdock.Timeout, match="prefill"):
        pair.owner.revoke(pair.ticket)
    pair.owner.revoke(pair.ticket)
    with pytest.raises(crossdock.AccessDenied):
        pair.write().wait()


def threads_of(side):
    return side.process.resources()["threads"]


@on_route(NCCL)
def test_both_sides_may_make_their_communicator_and_read_and_write_at_once(cluster):
    left, right = cluster.holder(), cluster.owner()
    directions = [(left, right), (right, left)]
    writes = [grant(*sides, 48 * MIB, local=RandomBytes(n)) for n, sides in enumerate(directions)]
    reads = [grant(*sides, 48 * MIB, owned=RandomBytes(n)) for n, sides in enumerate(directions)]
    transfers = [pair.write() for pair in writes] + [pair.read() for pair in reads]
    for transfer in transfers:
        transfer.wait()
        assert transfer.transport == "nccl"
    for n in range(2):
        assert not writes[n].owned.differs_from(RandomBytes(n))
        assert not reads[n].local.differs_from(RandomBytes(n))


def synchronize():
    import torch

    torch.cuda.synchronize()


@on_route(NCCL)
def test_a_dead_peer_aborts_its_communicator_and_leaves_the_gpu_usable(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 64 * MIB)
    traffic = pair.keep_reading()
    before = threads_of(pair.holder)
    pair.owner.process.kill()
    assert isinstance(traffic.outcome(), crossdock.PeerLost)
    pair.holder.run(synchronize)  # This would hang if an NCCL kernel were still spinning.
    # Three threads must end: Traffic's, the communicator's, and at least one of NCCL's own.
    assert eventually(lambda: threads_of(pair.holder) <= before - 3)
