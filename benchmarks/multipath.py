"""Times one large transfer over four equal-cost paths, against one plain TCP flow over the same paths.

Each transfer is the first between two new endpoints with default settings, so its time includes connecting,
and finding how many connections help. The rig and the processes are the tests', so `tests` must be in
PYTHONPATH.
"""

import argparse
import contextlib
import statistics
import sys
import time
from typing import Any

from harness.cluster import Cluster, grant
from harness.ecmp import PATHS, EcmpRig
from harness.memory import MIB, RandomBytes
from harness.process import Pool
from harness.routes import TCP_NAMESPACES

from benchmarks.one_flow import FlowSink, send_flow
from benchmarks.verdicts import Verdict, conclude

TRANSFER_BYTES = 256 * MIB
FLOW_BYTES = 64 * MIB
CUT_AFTER_SECONDS = 0.5
GOALS = {False: 2.5, True: 2.0}


def parse_runs(description: str | None) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=int, default=3)
    return int(parser.parse_args().runs)


def cluster_on(rig: Any, pool: Any) -> Any:
    return contextlib.closing(Cluster(pool, TCP_NAMESPACES, rig.hosts))


def one_flow_rate(rig: Any, pool: Any) -> float:
    with cluster_on(rig, pool) as cluster:
        sink = cluster.process(side=1).run(FlowSink, cluster.hosts[1].address)
        rate = float(FLOW_BYTES / cluster.process(side=0).run(send_flow, sink.address, FLOW_BYTES))
    print(f"one flow: {rate / 1e6:.1f} MB/s")
    return rate


def verdict_on(name: str, ratios: list[float], goal: float) -> Verdict:
    median = statistics.median(ratios)
    measured = f"{median:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return Verdict(name, f"{goal} times one flow", measured, median >= goal)


def transfer_rate(rig: Any, cluster: Any, op: str, cut: bool) -> float:
    defaults = {"timeout": None, "environment": {"CROSSDOCK_ENCRYPT": "default"}}
    holder, owner = cluster.holder(**defaults), cluster.owner(**defaults)
    contents = RandomBytes(1)
    pair = grant(holder, owner, TRANSFER_BYTES, **{"local" if op == "write" else "owned": contents})
    carried, start = rig.counter(), time.perf_counter()
    transfer = getattr(pair, op)()
    with contextlib.ExitStack() as stack:
        if cut:
            time.sleep(CUT_AFTER_SECONDS)
            stack.enter_context(rig.cut_to_a_tenth(max(PATHS, key=carried().__getitem__)))
        transfer.wait()
        rate = float(TRANSFER_BYTES / (time.perf_counter() - start))
    by_path = ", ".join(str(nbytes // MIB) for nbytes in carried())
    connections = holder.stats()["connections"]
    print(f"{op}: {rate / 1e6:.1f} MB/s; {connections} connections at the end; MiB by path: {by_path}")
    if (pair.owned if op == "write" else pair.local).differs_from(contents):
        raise RuntimeError(f"the bytes differ after a {op}")
    return rate


def main() -> int:
    runs = parse_runs(__doc__)
    with contextlib.ExitStack() as stack:
        rig, pool = EcmpRig(stack), stack.enter_context(contextlib.closing(Pool()))
        flow = one_flow_rate(rig, pool)
        verdicts = []
        for cut, goal in GOALS.items():
            for op in ("write", "read"):
                ratios = []
                for _ in range(runs):
                    with cluster_on(rig, pool) as cluster:
                        ratios.append(transfer_rate(rig, cluster, op, cut) / flow)
                name = f"{op}, four paths{', the busiest cut to a tenth' if cut else ''}"
                verdicts.append(verdict_on(name, ratios, goal))
    return conclude(verdicts)


if __name__ == "__main__":
    sys.exit(main())
