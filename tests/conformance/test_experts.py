"""Dispatch and combine over each fabric. Below torch, which is too slow to load under emulation."""

from pathlib import Path

import numpy as np
from crossdock import _native
from harness.routes import RDMA, UCX, on_routes
from harness.waiting import eventually

RANKS, EXPERTS, HIDDEN, TOP_K, TOKENS = 2, 6, 1000, 3, 40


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


def point(call, **arrays):
    for name, array in arrays.items():
        setattr(call, name, array.ctypes.data)


def run_rounds(rank, folder, listen, transports):
    """Each expert multiplies by its id. Small whole numbers make every order of summing exact."""
    options = _native.ExpertOptions()
    options.rank, options.num_experts, options.hidden, options.top_k = rank, EXPERTS, HIDDEN, TOP_K
    options.max_tokens, options.dtype = TOKENS, "float32"
    options.set_endpoint("cpu", listen, transports, 20)
    group = _native.ExpertGroup(options, gather_through(folder, rank))
    local = EXPERTS // RANKS
    routing = _native.ExpertRouting(EXPERTS, TOP_K, TOKENS, True, 1, False)
    handle, counts, offsets = (
        np.zeros(size, np.int32) for size in (group.handle_size(routing)[0], local, local + 1)
    )
    for seed, count in enumerate([TOKENS, rank * 7, 0, TOKENS, 1]):
        random = np.random.default_rng([seed, rank])
        x, weights = (random.integers(-9, 9, (count, width)).astype(np.float32) for width in (HIDDEN, TOP_K))
        experts = random.random((count, EXPERTS + 1)).argsort()[:, :TOP_K] - 1
        tokens = _native.ExpertTokens(routing, count, HIDDEN, "float32", 0, True)
        point(tokens, x=x, experts=experts, weights=weights, handle=handle, counts=counts, offsets=offsets)
        lane = group.send_tokens(tokens, True, 0)
        rows = np.empty((group.await_tokens(lane, 0)[0], HIDDEN), np.float32)
        group.place_tokens(lane, rows.ctypes.data, 0, 0, 0, 0, False, False, 0)
        rows *= np.repeat(rank * local + np.arange(local), counts)[:, None]
        sums = np.empty_like(x)
        results = _native.ExpertResults(routing, count, HIDDEN, "float32", True)
        point(results, rows=rows, handle=handle)
        lane = group.send_results(results, True, 0)
        group.sum_results(lane, sums.ctypes.data, 0)
        assert np.array_equal(sums, x * (weights * experts.clip(0)).sum(1, keepdims=True))
    traffic = group.facts()["endpoint"]["transports"]
    group.close()
    return traffic[transports[0]]["bytes_written"]


@on_routes(lambda route: route in (RDMA, UCX))
def test_tokens_reach_their_experts_and_their_sums_return(cluster, route, tmp_path):
    nodes = [cluster.holder(), cluster.owner()]  # for their processes and their environments
    runs = [
        node.start(run_rounds, rank, str(tmp_path), cluster.options(rank)["listen"], route.transports)
        for rank, node in enumerate(nodes)
    ]
    for run in runs:
        assert run.result() > TOKENS * HIDDEN * 4
