"""Dispatch and combine over RDMA, libfabric and UCX.

The test calls the native group directly, because torch is too slow to load in the emulated machine.
"""

from pathlib import Path

import numpy as np
import pytest
from crossdock import _native
from harness.routes import LIBFABRIC, RDMA, UCX, on_routes
from harness.waiting import eventually

RANKS, EXPERTS, HIDDEN, TOP_K, TOKENS = 2, 6, 1000, 3, 40
FLOAT32 = _native.Element.FLOAT32


def gather_through(folder, rank):
    turns = iter(range(100))

    def all_gather(ours):
        turn = next(turns)
        files = [Path(folder, f"{turn}-{other}") for other in range(RANKS)]
        Path(folder, str(rank)).write_bytes(ours)
        Path(folder, str(rank)).rename(files[rank])
        assert eventually(lambda: all(file.exists() for file in files))
        return [file.read_bytes() for file in files]

    return all_gather


def set_addresses(call, **arrays):
    for name, array in arrays.items():
        setattr(call, name, array.ctypes.data)


def run_rounds(rank, folder, listen, transports, mask_failures):
    """Each expert multiplies by its id. The values are small integers, so any order of summing is exact."""
    options = _native.ExpertOptions()
    options.rank, options.num_experts, options.hidden, options.top_k = rank, EXPERTS, HIDDEN, TOP_K
    options.max_tokens, options.dtype, options.mask_failures = TOKENS, "float32", mask_failures
    options.set_endpoint("cpu", listen, transports, 90)
    all_gather = gather_through(folder, rank)
    group = _native.ExpertGroup(options, all_gather)
    local = EXPERTS // RANKS
    routing = _native.ExpertRouting(EXPERTS, TOP_K, TOKENS, True, 1, False)
    handle, counts, offsets = (
        np.zeros(size, np.int32) for size in (group.handle_layout(routing)[0], local, local + 1)
    )
    before = group.info()
    for seed, count in enumerate([TOKENS, rank * 7, 0, TOKENS, 1]):
        random = np.random.default_rng([seed, rank])
        x, weights = (random.integers(-9, 9, (count, width)).astype(np.float32) for width in (HIDDEN, TOP_K))
        experts = random.random((count, EXPERTS + 1)).argsort()[:, :TOP_K] - 1
        call = _native.DispatchCall(x.ctypes.data, FLOAT32, count, HIDDEN, handle.ctypes.data, True)
        set_addresses(call, experts=experts, weights=weights, counts=counts, offsets=offsets)
        slot = group.send_tokens(routing, call, 0)
        rows = np.empty((group.await_tokens(slot, 0)[0], HIDDEN), np.float32)
        group.place_tokens(slot, rows.ctypes.data, 0, 0, 0, 0, 0)
        rows *= np.repeat(rank * local + np.arange(local), counts)[:, None]
        sums = np.empty_like(x)
        call = _native.CombineCall(rows.ctypes.data, FLOAT32, count, HIDDEN, handle.ctypes.data, True)
        group.sum_results(group.send_results(routing, call, 0), sums.ctypes.data, 0)
        assert np.array_equal(sums, x * (weights * experts.clip(0)).sum(1, keepdims=True))
    started = group.info()["endpoint"]["transfers"]["started"] - before["endpoint"]["transfers"]["started"]
    after = group.info()
    all_gather(b"")  # A rank that closed now would fail the other's target.
    group.close()
    return after["proxy_bytes"], after["nic_targets"], started - after["heartbeats"]


@pytest.mark.parametrize("mask_failures", [False, True], ids=["plain", "masks"])
@on_routes(lambda route: route in (RDMA, LIBFABRIC, UCX))
def test_tokens_reach_their_experts_and_their_sums_return(cluster, route, tmp_path, mask_failures):
    nodes = [cluster.holder(), cluster.owner()]  # Only their processes and environments are used.
    runs = [
        node.start(
            run_rounds, rank, str(tmp_path), cluster.options(rank)["listen"], route.transports, mask_failures
        )
        for rank, node in enumerate(nodes)
    ]
    for run in runs:
        nbytes, nic_targets, other_transfers = run.result()
        assert nbytes > TOKENS * HIDDEN * 4
        if route is not UCX:
            # The steps took no ordinary transfer, and so no control message.
            assert nic_targets == 1
            assert other_transfers <= 0
