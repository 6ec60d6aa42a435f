"""A MODEL of a decode step between nodes. It measures nothing, and no cluster has checked it.

It adds up today's stages, each of which ends before the next begins: the kernels, their stores to the relay
in host memory, the proxy, the wire, and the kernels' loads from the relay. The bytes are exact means for
experts that are picked at random. It assumes one NIC for each GPU, no incast and no slow rank.

Each default is a figure in docs/performance.md. The NIC has none there, so its two figures must be given:

    python -m benchmarks.expert_model --nic-gbps 400 --nic-latency-us 5
"""

from dataclasses import dataclass
from math import comb
from typing import Annotated

import typer
from crossdock.cli.output import format_bytes, print_table

# DeepSeek-V3's decode step, for which DeepEP has published its times.
TOKENS, HIDDEN, EXPERTS, TOP_K, GPUS_PER_NODE = 128, 7168, 256, 8, 8
FP8_ROW, BF16_ROW = HIDDEN + 4 * HIDDEN // 128, 2 * HIDDEN
ROUTING_BYTES = 12 * TOKENS * TOP_K + 4 * EXPERTS  # A dispatch's message lists every entry, and the counts.

# The microseconds of DeepEP V1's low-latency dispatch and combine, by GPUs, from docs/legacy.md in its
# repository. Those were H800s, each with a ConnectX-7 at 400 Gb/s.
DEEP_EP = {16: (118, 195), 32: (155, 273), 64: (173, 314)}


@dataclass(frozen=True)
class Costs:
    """Times are in microseconds, and rates in bytes a microsecond."""

    dispatch_kernels: float
    combine_kernels: float
    store_to_host: float
    load_from_host: float
    proxy_message: float
    nic_rate: float
    nic_latency: float


def chance_to_need(experts: int) -> float:
    """The chance that a token names at least one of that many experts."""
    return 1 - comb(EXPERTS - experts, TOP_K) / comb(EXPERTS, TOP_K)


def rows_to_other_nodes(gpus: int) -> float:
    """The rows that one rank sends in a dispatch, and gets back in a combine."""
    nodes = gpus // GPUS_PER_NODE
    return TOKENS * (nodes - 1) * chance_to_need(EXPERTS // nodes)


def predict(gpus: int, costs: Costs) -> tuple[float, float]:
    """Returns the microseconds of a dispatch and of a combine."""
    other_nodes, on_wire = gpus // GPUS_PER_NODE - 1, rows_to_other_nodes(gpus)
    # A token is stored once if it leaves its node, and loaded once by each rank that needs it.
    stored = TOKENS * (1 - comb(EXPERTS // (other_nodes + 1), TOP_K) / comb(EXPERTS, TOP_K))
    loaded = TOKENS * (gpus - GPUS_PER_NODE) * chance_to_need(EXPERTS // gpus)
    routing = other_nodes * ROUTING_BYTES
    fixed = other_nodes * costs.proxy_message + costs.nic_latency
    dispatch = (
        (stored * FP8_ROW + ROUTING_BYTES) / costs.store_to_host
        + (on_wire * FP8_ROW + routing) / costs.nic_rate
        + (loaded * FP8_ROW + GPUS_PER_NODE * routing) / costs.load_from_host
    )
    combine = on_wire * BF16_ROW * (1 / costs.store_to_host + 1 / costs.nic_rate + 1 / costs.load_from_host)
    return costs.dispatch_kernels + fixed + dispatch, costs.combine_kernels + fixed + combine


def run(
    nic_gbps: Annotated[float, typer.Option(min=1, help="What one NIC delivers, in gigabits a second.")],
    nic_latency_us: Annotated[float, typer.Option(min=0, help="From a post to the flag, for a few bytes.")],
    dispatch_us: Annotated[float, typer.Option(min=0, help="An FP8 dispatch within one node.")] = 34,
    combine_us: Annotated[float, typer.Option(min=0, help="A BF16 combine within one node.")] = 96 - 34,
    store_gb_s: Annotated[float, typer.Option(min=1, help="A kernel's stores to pinned memory.")] = 33.5,
    load_gb_s: Annotated[float, typer.Option(min=1, help="A kernel's loads from pinned memory.")] = 41.1,
    message_us: Annotated[float, typer.Option(min=0, help="The proxy's time for one message.")] = 0.074,
) -> None:
    """Prints the model's predictions beside DeepEP's published times."""
    rates = store_gb_s * 1e3, load_gb_s * 1e3
    costs = Costs(dispatch_us, combine_us, *rates, message_us, nic_gbps * 1e3 / 8, nic_latency_us)
    rows = []
    for gpus, theirs in DEEP_EP.items():
        nbytes = [rows_to_other_nodes(gpus) * row for row in (FP8_ROW, BF16_ROW)]
        times = [each / costs.nic_rate for each in nbytes], predict(gpus, costs), theirs
        pairs = (" / ".join(f"{time:.0f}" for time in pair) for pair in times)
        rows.append([str(gpus), " / ".join(format_bytes(round(each)) for each in nbytes), *pairs])
    print_table(
        "A MODEL, not a measurement: dispatch / combine of 128 tokens, in µs",
        ["GPUs", "Rows to other nodes", "Wire alone", "crossdock, modelled", "DeepEP V1, published"],
        rows,
    )


if __name__ == "__main__":
    typer.run(run)
