"""Compares the speed of two installations of crossdock. Their timings alternate, so load affects both alike.

python -m benchmarks.compare OLD/bin/python NEW/bin/python [--device cuda]
"""

import argparse
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.verdicts import Verdict, conclude
from benchmarks.workload import LARGE, OPS, SMALL, TINY

MAX_RATIO = 1.05
MEMORIES = {"cpu": ("allocate", "ordinary", "bare", "tcp"), "cuda": ("ordinary", "bare")}


class Side:
    """A process that runs `compare_side`. It replies to each line of input with one line."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def request(self, line: str) -> str:
        assert self._process.stdin
        assert self._process.stdout
        print(line, file=self._process.stdin, flush=True)
        return self._process.stdout.readline().strip()


@contextmanager
def start_side(python: str, device: str) -> Iterator[Side]:
    command = [python, "-m", "benchmarks.compare_side", device]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Side(process)


def measure(arguments: argparse.Namespace, times: dict[str, list[tuple[float, float]]]) -> None:
    pythons, device, turns = arguments.pythons, arguments.device, arguments.turns
    with ExitStack() as stack:
        pairs = [[stack.enter_context(start_side(python, device)) for _ in range(2)] for python in pythons]
        for memory in arguments.memory or MEMORIES[device]:
            for owner, holder in pairs:
                holder.request(f"open {memory} {owner.request(f'export {memory}')}")
            for case in (TINY,) if memory == "bare" else (TINY, SMALL, LARGE):
                for op in OPS:
                    for turn in range(turns):
                        order = (0, 1) if turn % 2 else (1, 0)
                        took = {
                            n: float(pairs[n][1].request(f"time {op} {case.size} {case.count}"))
                            for n in order
                        }
                        times[f"{memory}, {op}, {case.count} x {case.size} B"].append((took[0], took[1]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs=2, metavar="PYTHON")
    parser.add_argument("--device", choices=MEMORIES, default="cpu")
    parser.add_argument("--memory", choices=MEMORIES["cpu"], action="append", help="only these cases")
    parser.add_argument("--processes", type=int, default=3, help="how many times to start new processes")
    parser.add_argument("--turns", type=int, default=6)
    arguments = parser.parse_args()
    times: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for _ in range(arguments.processes):
        measure(arguments, times)
    verdicts = []
    for name, pairs in times.items():
        ratio = statistics.median(new / old for old, new in pairs)
        old, new = (1e6 * statistics.median(column) for column in zip(*pairs, strict=True))
        measured = f"{ratio:.3f} ({old:,.2f} to {new:,.2f} µs)"
        verdicts.append(Verdict(name, f"at most {MAX_RATIO}", measured, ratio <= MAX_RATIO))
    return conclude(verdicts)


if __name__ == "__main__":
    sys.exit(main())
