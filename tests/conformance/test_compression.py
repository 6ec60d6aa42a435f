"""Lossless compression: what shrinks, who decides, and what damage does.

The other files check the promises with it, on the routes `tcp-compressed` and `cuda-compressed`.
"""

from dataclasses import replace

import crossdock
import numpy as np
import pytest
from harness.cluster import grant
from harness.memory import KIB, MIB, RandomBytes
from harness.routes import CUDA, HOST, LIBFABRIC, TCP, TCP_NAMESPACES, UCX, on_route
from harness.waiting import eventually

ON, OFF = {"CROSSDOCK_COMPRESS": "on"}, {"CROSSDOCK_COMPRESS": "off"}


def always_compressing(*routes):
    """Runs a test on each route, with compression turned on."""
    forced = [replace(route, environment=route.environment | ON) for route in routes]
    return pytest.mark.parametrize(
        "route", [pytest.param(each, id=each.name, marks=each.marks) for each in forced]
    )


ON_GPU = replace(TCP, name="cuda", local=CUDA, remote=CUDA)
on_both_devices = always_compressing(TCP, ON_GPU)
between_all_devices = always_compressing(
    TCP,
    UCX,
    ON_GPU,
    replace(ON_GPU, name="cuda-host", remote=HOST),
    replace(ON_GPU, name="host-cuda", local=HOST),
)


def floats(nbytes, dtype="bfloat16", seed=0):
    """Returns the bytes of normally distributed values."""
    values = np.random.default_rng(seed).standard_normal(nbytes // 2 + 1, np.float32)
    values = values.view(np.uint16)[1::2].copy() if dtype == "bfloat16" else values.astype(dtype)
    return values.view(np.uint8)[:nbytes]


def counts_of(endpoint):
    """Returns the bytes that have travelled compressed, and the bytes that this has saved."""
    rows = [transport["compression"] for transport in endpoint.stats()["transports"].values()]
    return np.array([sum(row[key] for row in rows) for key in ("bytes", "saved_bytes")])


def there_and_back(pair, values):
    pair.local.fill(values)
    pair.write().wait()
    assert not pair.owned.differs_from(values)
    pair.local.fill(0)
    pair.read().wait()
    assert not pair.local.differs_from(values)


@between_all_devices
def test_floats_shrink_and_other_data_goes_as_it_is(cluster):
    nbytes = MIB + 12 * KIB + 1
    pair = grant(cluster.holder(), cluster.owner(), nbytes)
    # Timing decides the slices. A short one may take one more step of padding, and the last may not shrink.
    for dtype, least in [("bfloat16", 0.24), ("float16", 0.06), ("float32", 0.09)]:
        before = counts_of(pair.holder)
        there_and_back(pair, floats(nbytes, dtype))
        compressed, saved = counts_of(pair.holder) - before
        assert 2 * (MIB - 64 * KIB) <= compressed <= 2 * nbytes
        assert least < saved / compressed < 0.3

    before = counts_of(pair.holder)
    there_and_back(pair, RandomBytes(1))
    assert (counts_of(pair.holder) == before).all()


@on_both_devices
def test_every_bit_pattern_survives(cluster):
    values = floats(2 * MIB).view(np.uint16).reshape(-1, 16)
    values[:, 0] = values[:, 5] = np.random.default_rng(1).permutation(1 << 16)
    pair = grant(cluster.holder(), cluster.owner(), 2 * MIB)
    there_and_back(pair, values.ravel().view(np.uint8))
    assert counts_of(pair.holder)[0] == 4 * MIB


@between_all_devices
@pytest.mark.parametrize("size", [2, 384, 6 * KIB])
def test_scattered_blocks_shrink_too(cluster, size):
    count = 192 * KIB // size
    values, ids = floats(2 * count * size), np.random.default_rng(2).permutation(2 * count)[:count]
    holder, owner = cluster.holder(), cluster.owner()
    scattered, whole = owner.buffer(len(values), values), holder.buffer(count * size)
    # The owner's ticket hides its blocks, so a slice may have more of them than a kernel takes.
    remote = holder.open(owner.export(scattered.span.blocks(ids, size)))
    holder.read(remote, whole.span).wait()
    assert not whole.differs_from(values.reshape(-1, size)[ids].ravel())

    whole.fill(values[: count * size])
    holder.write(whole.span, remote).wait()
    expected = values.copy()
    expected.reshape(-1, size)[ids] = values[: count * size].reshape(-1, size)
    assert not scattered.differs_from(expected)
    assert counts_of(holder)[0] >= count * size


@always_compressing(LIBFABRIC)
def test_a_nic_compresses_only_what_it_packs(cluster):
    values = floats(MIB)
    pair = grant(cluster.holder(), cluster.owner(), MIB, local=values)
    (whole := pair.write()).wait()
    assert (whole.path, counts_of(pair.holder)[0]) == ("one-sided", 0)

    pair.owned.fill(0)
    ids = np.arange(MIB // 64)[::-1].copy()
    (tiny := pair.holder.write(pair.local.span, pair.remote.blocks(ids, 64))).wait()
    assert tiny.path == "packed"
    assert counts_of(pair.holder)[0] > 0
    assert not pair.owned.differs_from(values.reshape(-1, 64)[::-1].ravel())


@pytest.mark.parametrize(
    ("route", "holders", "owners", "nbytes"),
    [
        (TCP, ON, OFF, MIB),
        (TCP, OFF, ON, MIB),
        (TCP, ON, ON, 64 * KIB),
        (replace(TCP, transports=("shm",), environment={"CROSSDOCK_SHM_CROSS_MEMORY": "0"}), ON, ON, MIB),
    ],
    ids=["off at the owner", "off at the holder", "a small transfer", "a ring"],
)
def test_nothing_is_compressed(cluster, holders, owners, nbytes):
    pair = grant(cluster.holder(environment=holders), cluster.owner(environment=owners), nbytes)
    there_and_back(pair, floats(nbytes))
    assert not counts_of(pair.holder).any()


@on_route(TCP_NAMESPACES)
def test_a_slow_link_tries_compression_by_itself(cluster):
    values = floats(2 * MIB)
    pair = grant(cluster.holder(), cluster.owner(), len(values), local=values)
    pair.write().wait()
    with cluster.hosts[0].throttled("wire", "200mbit"):
        assert eventually(lambda: pair.write().wait() or counts_of(pair.holder)[0] > 0)
    assert not pair.owned.differs_from(values)


@always_compressing(TCP_NAMESPACES)
@pytest.mark.parametrize("action", ["write", "read"])
def test_frames_are_sent_again_after_a_cut(cluster, action):
    holder = cluster.holder(environment={"CROSSDOCK_TCP_STREAMS": "1"})
    owner, relay = cluster.relayed_owner(holder)
    pair, values = grant(holder, owner, MIB), floats(MIB)
    source, target = (pair.local, pair.owned) if action == "write" else (pair.owned, pair.local)
    getattr(pair, action)().wait()
    source.fill(values)
    relay.damage("listener" if action == "write" else "dialler")  # TLS then ends the connection.
    getattr(pair, action)().wait()
    assert not target.differs_from(values)
    assert (holder.stats()["failovers"], counts_of(holder)[0]) == (1, 2 * MIB)


@always_compressing(
    TCP_NAMESPACES, replace(TCP_NAMESPACES, name="cuda", local=CUDA, remote=CUDA, transports=("tcp",))
)
def test_a_damaged_frame_fails_its_transfer_even_in_the_clear(cluster):
    clear = {"CROSSDOCK_ENCRYPT": "off", "CROSSDOCK_TCP_STREAMS": "1"}
    holder = cluster.holder(environment=clear)
    owner, relay = cluster.relayed_owner(holder, environment=clear)
    # The bit may happen to be in a reply's header, and then the read ends in another way.
    pair = grant(holder, owner, MIB, owned=1)
    pair.read().wait()

    def fails_by_damage():
        relay.damage("dialler")
        pair.holder.run(crossdock.wait, [transfer := pair.read()])
        assert not pair.local.differs_from(1)
        return "a compressed slice was damaged" in str(transfer.error)

    assert eventually(fails_by_damage)
    pair.read().wait()
