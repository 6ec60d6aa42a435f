"""Times 8-byte transfers on the host against NIXL's, in short turns.

`python -m benchmarks` times one engine after another, and a shared machine's speed can change twofold in
between. Here each ratio is of two neighbouring turns.
"""

import statistics
import sys
from contextlib import ExitStack
from multiprocessing.connection import Connection

from benchmarks.isolation import isolate

if __name__ == "__main__":
    isolate()  # This must come before the imports that may start threads.

from benchmarks.pair import Contender, child, receive_from, run_owner
from benchmarks.run import CONTENDERS
from benchmarks.targets import TARGETS
from benchmarks.verdicts import Verdict, conclude
from benchmarks.workload import OPS, TINY, Op, median_seconds

TURNS = 100
SECONDS_PER_TURN = 0.02
BASELINE = "NIXL"


def run_holder(pipe: Connection, contender: Contender, owner: Connection) -> None:
    """Answers each name of an operation with its median time over one turn."""
    engine = contender.engine("holder", contender.local)
    engine.connect(receive_from(owner))
    engine.prepare(TINY)
    picks = [(TINY.pick(2 * n), TINY.pick(2 * n + 1)) for n in range(8)]

    def time_turn(op: Op) -> float:
        return median_seconds(
            lambda n: engine.move(op, TINY.size, *picks[n % 8]), 1_000_000, SECONDS_PER_TURN
        )

    while True:
        pipe.send(time_turn(pipe.recv()))


def main() -> int:
    goals = {
        each.engine: each.ratio for each in TARGETS if each.case is TINY and each.baselines == (BASELINE,)
    }
    verdicts = []
    with ExitStack() as stack:
        holders = {}
        for contender in CONTENDERS["cpu"]:
            if contender.name in (*goals, BASELINE):
                owner = stack.enter_context(child(run_owner, contender))
                holders[contender.name] = stack.enter_context(child(run_holder, contender, owner))
        for op in OPS:
            times: dict[str, list[float]] = {name: [] for name in holders}
            for name, holder in TURNS * list(holders.items()):
                holder.send(op)
                times[name].append(receive_from(holder))
            for name, goal in goals.items():
                ratio = statistics.median(b / a for a, b in zip(times[name], times[BASELINE], strict=True))
                ours, theirs = (1e6 * statistics.median(times[each]) for each in (name, BASELINE))
                measured = f"{ratio:.1f} x ({ours:.2f} against {theirs:.2f} µs)"
                verdicts.append(
                    Verdict(f"{name}, 8 B {op}", f"{goal:g} x {BASELINE}", measured, ratio >= goal)
                )
    return conclude(verdicts)


if __name__ == "__main__":
    sys.exit(main())
