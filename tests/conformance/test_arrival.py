"""Promise 1: when a transfer succeeds, all its bytes are in the target."""

import crossdock
import numpy as np
import pytest
from harness import in_helper
from harness.cluster import connect_peers, grant
from harness.memory import GIB, KIB, MIB, Memory, RandomBytes, bare_tensor, load, store
from harness.routes import TCP_NAMESPACES, on_every_route, on_main_routes, on_route


@on_every_route
def test_bytes_arrive_by_the_expected_route(cluster, route):
    size = 5 * MIB + 3
    pair = grant(cluster.holder(), cluster.owner(), size)
    for seed, length in enumerate([1, 8, 4097, 64 * KIB, 64 * KIB + 1, size]):
        here, there = pair.local.span[:length], pair.remote[:length]
        pair.local.fill(RandomBytes(seed), 0, length)
        written = pair.holder.write(here, there)
        assert written.wait() is None
        assert not pair.owned.differs_from(RandomBytes(seed), 0, length)

        pair.owned.fill(RandomBytes(seed + 100), 0, length)
        read = pair.holder.read(there, here)
        read.wait()
        assert not pair.local.differs_from(RandomBytes(seed + 100), 0, length)
        for transfer in (written, read):
            assert (transfer.transport, transfer.path, transfer.nbytes) == (
                route.transport,
                route.path,
                length,
            )
    assert f"{route.transport}: chosen" in pair.remote.peer.explain()


@on_every_route
@pytest.mark.parametrize(("size", "count"), [(4096, 700), (24, 5000), (1001, 300)])
def test_scattered_blocks_arrive_in_their_slots_and_nowhere_else(cluster, size, count):
    slots = 2 * count
    pair = grant(cluster.holder(), cluster.owner(), slots * size, local=RandomBytes(1), owned=RandomBytes(2))
    ours, theirs = (np.random.default_rng(seed).permutation(slots)[:count] for seed in (3, 4))
    local, owned = (RandomBytes(seed).take(slots * size).reshape(slots, size) for seed in (1, 2))

    pair.holder.write(pair.local.span.blocks(ours, size), pair.remote.blocks(theirs, size)).wait()
    owned[theirs] = local[ours]
    assert not pair.owned.differs_from(owned.ravel())

    pair.holder.read(pair.remote.blocks(ours, size), pair.local.span.blocks(theirs, size)).wait()
    local[theirs] = owned[ours]
    assert not pair.local.differs_from(local.ravel())


@on_every_route
def test_the_two_sides_may_have_different_segments_at_any_alignment(cluster):
    random = np.random.default_rng(5)
    total, room = 3 * MIB, 8 * MIB

    def scattered(pieces):
        cuts = np.sort(random.choice(np.arange(1, total), pieces - 1, replace=False))
        starts, lengths = np.r_[0, cuts], np.diff(np.r_[0, cuts, total])
        order = random.permutation(pieces)
        return (starts + np.cumsum(random.integers(0, 40, pieces)))[order], lengths[order]

    def positions(offsets, lengths):
        return np.repeat(offsets - np.r_[0, np.cumsum(lengths)[:-1]], lengths) + np.arange(total)

    here, there = scattered(70_000), scattered(900)
    pair = grant(cluster.holder(), cluster.owner(), room, local=RandomBytes(6))
    pair.holder.write(pair.local.span.segments(*here), pair.remote.segments(*there)).wait()
    expected = np.zeros(room, np.uint8)
    expected[positions(*there)] = RandomBytes(6).take(room)[positions(*here)]
    assert not pair.owned.differs_from(expected)

    pair.local.fill(0)
    pair.holder.read(pair.remote.segments(*here), pair.local.span.segments(*there)).wait()
    back = np.zeros(room, np.uint8)
    back[positions(*there)] = expected[positions(*here)]
    assert not pair.local.differs_from(back)


def write_many_small_spans(endpoint, local, remote, count):
    endpoint.write(local, [remote.segments([64 * n, 64 * n + 20], [16, 32]) for n in range(count)]).wait()


@on_main_routes
def test_a_list_of_thousands_of_spans_is_one_transfer(cluster):
    count = 3000
    pair = grant(cluster.holder(), cluster.owner(), 64 * count, local=RandomBytes(1))
    pair.holder.run(write_many_small_spans, pair.holder, pair.local.span[: 48 * count], pair.remote, count)
    expected = np.zeros((count, 64), np.uint8)
    expected[:, np.r_[0:16, 20:52]] = RandomBytes(1).take(48 * count).reshape(count, 48)
    assert not pair.owned.differs_from(expected.ravel())


@on_every_route
def test_named_spans_are_matched_by_name_across_regions(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    ids, size = [5, 1, 3], 32 * KIB
    layers = {f"layer{n}": owner.buffer(8 * size) for n in range(3)}
    sources = {name: holder.buffer(3 * size, RandomBytes(n)) for n, name in enumerate(layers)}
    remote = holder.open(
        owner.export({name: layer.span.blocks(ids, size) for name, layer in layers.items()}, "w")
    )
    assert (remote.names, remote.nbytes, remote.access) == (list(layers), 9 * size, "w")

    holder.write({name: sources[name].span for name in reversed(layers)}, remote).wait()
    for n, layer in enumerate(layers.values()):
        expected = np.zeros((8, size), np.uint8)
        expected[ids] = RandomBytes(n).take(3 * size).reshape(3, size)
        assert not layer.differs_from(expected.ravel())


@on_every_route
def test_one_transfer_may_mix_tickets_and_kinds_of_memory(cluster):
    holder, owner, size = cluster.holder(), cluster.owner(), 300 * KIB
    owned = [owner.buffer(size, memory=memory) for memory in (None, Memory.HOST, Memory.SHARED)]
    local = [
        holder.buffer(3 * size // 2, RandomBytes(n), memory) for n, memory in enumerate((Memory.HOST, None))
    ]
    remotes = [
        holder.open(owner.export([owned[0].span, owned[1].span])),
        holder.open(owner.export(owned[2].span)),
    ]
    ids = np.random.default_rng(0).permutation(2 * size // KIB)

    holder.write([buffer.span for buffer in local], [remotes[0].blocks(ids, KIB), remotes[1]]).wait()
    sent = np.concatenate([RandomBytes(n).take(3 * size // 2) for n in range(2)]).reshape(-1, KIB)
    expected = sent.copy()
    expected[ids] = sent[: len(ids)]
    for buffer, contents in zip(owned, expected.reshape(3, size), strict=True):
        assert not buffer.differs_from(contents)


@on_main_routes
def test_success_is_never_reported_before_a_slow_owner_has_the_bytes(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 16 * MIB)
    for seed in range(2):
        pair.local.fill(RandomBytes(seed))
        with pair.owner.process.slowed():
            pair.write().wait()
        assert not pair.owned.differs_from(RandomBytes(seed))


def check_on_arrival(endpoint, buffer, contents, counter):
    if counter is None:
        assert in_helper.collect(endpoint, 1) == [b"there"]
    else:
        assert endpoint.wait_signal(counter.span, 1, timeout=20) == 1
    return buffer.differs_from(contents)


@on_every_route
@pytest.mark.parametrize("by", ["notification", "signal"])
def test_a_notification_or_signal_arrives_after_all_the_data(cluster, by):
    pair = grant(
        cluster.holder(environment={"CROSSDOCK_TCP_STREAMS": "3"}),
        cluster.owner(),
        24 * MIB,
        local=RandomBytes(1),
    )
    counter = pair.owner.buffer(8) if by == "signal" else None
    announcement = (
        {"signal": pair.holder.open(pair.owner.export(counter.span, "w"))}
        if counter
        else {"notify": b"there"}
    )
    checked = pair.owner.start(check_on_arrival, pair.owner, pair.owned, RandomBytes(1), counter)
    pair.write(**announcement).wait()
    assert not checked.result()


@on_route(TCP_NAMESPACES)
def test_a_notification_does_not_overtake_a_delayed_connection(cluster):
    holder = cluster.holder(environment={"CROSSDOCK_TCP_STREAMS": "2"})
    owner, relay = cluster.relayed_owner(holder)
    pair = grant(holder, owner, 16 * MIB)
    pair.write().wait()
    relay.slow_down("listener", 0.003, busiest_only=True)

    pair.local.fill(RandomBytes(1))
    checked = owner.start(check_on_arrival, owner, pair.owned, RandomBytes(1), None)
    pair.write(notify=b"there").wait()
    assert not checked.result()


def send_numbered(endpoint, peer, count):
    in_helper.wait_for_all([endpoint.notify(peer, b"%d" % n) for n in range(count)])


def reply_to_first(endpoint):
    (notification,) = endpoint.notifications(20, b"ask")
    endpoint.notify(notification.peer, b"reply to " + notification.peer.name.encode()).wait()


@on_main_routes
def test_notifications_arrive_once_in_order_and_can_be_answered(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    peer = connect_peers(holder, owner)
    holder.run(send_numbered, holder, peer, 5000)
    holder.notify(peer, b"ask").wait()
    owner.run(reply_to_first, owner)
    assert holder.collect(1) == [b"reply to prefill"]
    assert owner.collect(5000) == [b"%d" % n for n in range(5000)]
    assert owner.notifications() == []


@on_main_routes
def test_a_notification_after_transfers_is_sent_only_if_all_succeed(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    good, bad = grant(holder, owner, 8 * MIB, local=RandomBytes(1)), grant(holder, owner, KIB, access="r")
    refused = holder.notify(good.remote.peer, b"both", after=[good.write(), bad.write()])
    with pytest.raises(crossdock.AccessDenied, match="not sent"):
        refused.wait()
    holder.notify(good.remote.peer, b"one", after=good.write()).wait()
    assert owner.collect(1) == [b"one"]
    assert not good.owned.differs_from(RandomBytes(1))


def post_many(endpoint, local, remote, count, size):
    spans = [slice(n * size, (n + 1) * size) for n in range(count)]
    in_helper.wait_for_all([endpoint.write(local[span], remote[span]) for span in spans])


@on_main_routes
def test_a_deep_queue_loses_nothing(cluster):
    holder = cluster.holder(environment={"CROSSDOCK_QUEUE_DEPTH": "8"})
    pair = grant(holder, cluster.owner(), 10_000 * 160, local=RandomBytes(1))
    holder.run(post_many, holder, pair.local.span, pair.remote, 10_000, 160)
    assert not pair.owned.differs_from(RandomBytes(1))

    ids = np.random.default_rng(0).permutation(100_000)
    pair.local.fill(RandomBytes(2))
    holder.write(pair.local.span.blocks(ids, 16), pair.remote.blocks(ids, 16)).wait()
    assert not pair.owned.differs_from(RandomBytes(2))


class HugeRegion:
    """A region of more than 4 GiB. Only its two ends are touched, so it takes little host memory."""

    def __init__(self, endpoint, memory):
        self.tensor = bare_tensor(memory, 4 * GIB + MIB)
        self.region = endpoint.register(self.tensor)

    def fill_end(self, contents):
        store(self.tensor[4 * GIB :], contents)

    def ends(self):
        return load(self.tensor[:MIB]), load(self.tensor[4 * GIB :])


@on_main_routes
@pytest.mark.slow
def test_offsets_past_four_gibibytes_do_not_wrap(cluster, route):
    holder, owner = cluster.holder(), cluster.owner()
    ours = holder.run(HugeRegion, holder, route.local)
    ours.fill_end(RandomBytes(1))
    ids = 4 * GIB // 4096 + np.arange(256)[::-1]
    if route.remote is Memory.SHARED:
        theirs = owner.allocate(4 * GIB + MIB)
        remote, ends = holder.open(owner.export(theirs)), lambda: owner.run(ends_of, theirs)
    else:
        theirs = owner.run(HugeRegion, owner, route.remote)
        remote, ends = holder.open(owner.export(theirs.region)), theirs.ends
    holder.write(ours.region.blocks(ids, 4096), remote.blocks(ids, 4096)).wait()
    start, end = ends()
    assert not start.any()
    assert np.array_equal(end, RandomBytes(1).take(MIB))


def ends_of(region):
    whole = np.asarray(region)
    return whole[:MIB].copy(), whole[4 * GIB :].copy()


@on_every_route
def test_an_endpoint_can_open_its_own_ticket(cluster, route):
    side = cluster.owner()
    source, target = side.buffer(MIB, RandomBytes(1), route.local), side.buffer(MIB)
    remote = side.open(side.export(target.span))
    side.write(source.span, remote, notify=b"self").wait()
    assert side.collect(1) == [b"self"]
    assert not target.differs_from(RandomBytes(1))
