"""A MODEL of a decode step between nodes. It measures nothing, and no cluster has checked it.

It adds up the stages of a step whose rows go from GPU to GPU. A decode step is one chunk, so each stage ends
before the next begins. The bytes are exact means for experts that are picked at random. It assumes one NIC
for each GPU, no incast and no slow rank.

The kernels' costs were measured on one GPU, with the driver's copies in place of NICs. The links are assumed:

    python -m benchmarks.expert_model --nic-gbps 400 --nic-latency-us 5 --nvlink-gb-s 300
"""

from dataclasses import dataclass
from math import comb
from typing import Annotated

import typer
from crossdock.cli.output import format_bytes, print_table

# DeepSeek-V3's decode step, for which DeepEP has published its times.
TOKENS, HIDDEN, EXPERTS, TOP_K, GPUS_PER_NODE = 128, 7168, 256, 8, 8
FP8_ROW, BF16_ROW = 7424, 2 * HIDDEN  # An FP8 row has its scales beside it, and is padded to a cache line.
HEAD_BYTES = TOKENS * (12 * TOP_K + 8) + 4 * EXPERTS  # A dispatch lists every entry, and the counts.

# The microseconds of DeepEP V1's low-latency dispatch and combine, by GPUs, from docs/legacy.md in its
# repository. Those were H800s, each with a ConnectX-7 at 400 Gb/s.
DEEP_EP = {16: (118, 195), 32: (155, 273), 64: (173, 314)}


@dataclass(frozen=True)
class Costs:
    """Times are in microseconds, and rates in bytes a microsecond."""

    dispatch: float
    combine: float
    proxy_message: float
    nic_rate: float
    nic_latency: float
    nvlink_rate: float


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
    fixed = other_nodes * costs.proxy_message + costs.nic_latency
    # A rank reads each row that it needs from a gateway or a source, and all but one in eight are other GPUs.
    within_node = TOKENS * gpus * chance_to_need(EXPERTS // gpus) * (GPUS_PER_NODE - 1) / GPUS_PER_NODE
    dispatch, combine = (
        on_wire * row / costs.nic_rate + within_node * row / costs.nvlink_rate for row in (FP8_ROW, BF16_ROW)
    )
    heads = other_nodes * HEAD_BYTES / costs.nic_rate
    return costs.dispatch + fixed + heads + dispatch, costs.combine + fixed + combine


def run(
    nic_gbps: Annotated[float, typer.Option(min=1, help="What one NIC delivers, in gigabits a second.")],
    nic_latency_us: Annotated[float, typer.Option(min=0, help="From a post to the flag, for a few bytes.")],
    nvlink_gb_s: Annotated[float, typer.Option(min=1, help="A kernel's loads from the node's other GPUs.")],
    dispatch_us: Annotated[
        float, typer.Option(min=0, help="An FP8 dispatch of one token between two nodes.")
    ] = 50.4,
    combine_us: Annotated[
        float, typer.Option(min=0, help="A BF16 combine of one token between two nodes.")
    ] = 44.6,
    rows_us: Annotated[float, typer.Option(min=0, help="What 128 tokens add to both, on a whole GPU.")] = 16,
    message_us: Annotated[float, typer.Option(min=0, help="The proxy's time for one message.")] = 0.074,
) -> None:
    """Prints the model's predictions beside DeepEP's published times."""
    kernels = dispatch_us + rows_us / 3, combine_us + 2 * rows_us / 3  # A combine's rows are twice as long.
    costs = Costs(*kernels, message_us, nic_gbps * 1e3 / 8, nic_latency_us, nvlink_gb_s * 1e3)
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
