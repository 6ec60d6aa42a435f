"""Times the NCCL plugin over four equal-cost paths, against one plain TCP flow over the same paths.

The tests' driver plays NCCL's part, with the two channels, buffers and message sizes of NCCL's ring, and
checks every byte. Each run has two new ranks with default settings, so its time includes finding how many
connections help. `tests` must be in PYTHONPATH.
"""

import contextlib
import sys
import time
from typing import Any

from harness.ecmp import EcmpRig
from harness.memory import MIB
from harness.process import Pool
from integrations.nccl import job

from benchmarks.multipath import TRANSFER_BYTES, one_flow_rate, parse_runs, verdict_on
from benchmarks.verdicts import conclude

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
    runs = parse_runs(__doc__)
    with contextlib.ExitStack() as stack:
        rig, pool = EcmpRig(stack), stack.enter_context(contextlib.closing(Pool()))
        flow = one_flow_rate(rig, pool)
        ratios = [plugin_rate(rig, pool) / flow for _ in range(runs)]
    return conclude([verdict_on("NCCL plugin, four paths", ratios, GOAL)])


if __name__ == "__main__":
    sys.exit(main())
