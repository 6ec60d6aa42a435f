"""Times the NCCL plugin over four equal-cost paths, against one plain TCP flow over the same paths.

The tests' driver plays NCCL's part, with the two channels, buffers and message sizes of NCCL's ring, and
checks every byte. Each run has two new ranks with default settings, so its time includes finding how many
connections help. `tests` must be in PYTHONPATH.
"""

import argparse
import contextlib
import statistics
import sys
import time
from typing import Any

from harness.cluster import Cluster
from harness.ecmp import EcmpRig
from harness.memory import MIB
from harness.process import Pool
from harness.routes import TCP_NAMESPACES
from integrations.nccl import job

from benchmarks.multipath import TRANSFER_BYTES, one_flow_rate
from benchmarks.verdicts import Verdict, conclude

CHANNELS = 2
GOAL = 2.5


def plugin_rate(rig: Any, pool: Any) -> float:
    defaults = dict.fromkeys(["CROSSDOCK_ENCRYPT", "CROSSDOCK_TIMEOUT", "CROSSDOCK_TRANSPORTS"], "default")
    with contextlib.ExitStack() as stack:
        ranks = [job.start_rank(stack, pool, host, **defaults) for host in rig.hosts]
        ends = job.connect(*ranks, CHANNELS)
        carried, start = rig.counter(), time.perf_counter()
        job.exchange(ranks, ends, [MIB] * (TRANSFER_BYTES // MIB // CHANNELS))
        rate = float(TRANSFER_BYTES / (time.perf_counter() - start))
    print(f"plugin: {rate / 1e6:.1f} MB/s; MiB by path: {', '.join(str(each // MIB) for each in carried())}")
    return rate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    with contextlib.ExitStack() as stack:
        rig, pool = EcmpRig(stack), stack.enter_context(contextlib.closing(Pool()))
        with contextlib.closing(Cluster(pool, TCP_NAMESPACES, rig.hosts)) as cluster:
            flow = one_flow_rate(cluster)
        print(f"one flow: {flow / 1e6:.1f} MB/s")
        ratios = [plugin_rate(rig, pool) / flow for _ in range(runs)]
    median = statistics.median(ratios)
    measured = f"{median:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return conclude([Verdict("NCCL plugin, four paths", f"{GOAL} times one flow", measured, median >= GOAL)])


if __name__ == "__main__":
    sys.exit(main())
