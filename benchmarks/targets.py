"""crossdock's speed targets. Each compares figures from the same run."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.verdicts import Verdict
from benchmarks.workload import LARGE, OPS, SMALL, TINY, Case, Results


@dataclass(frozen=True)
class Target:
    """`engine` must be `ratio` times as fast as the best baseline, or take at most `slack` seconds more."""

    engine: str
    case: Case
    baselines: tuple[str, ...]
    ratio: float = 1.0
    slack: float = 0.0

    def judge(self, results: Results, op: str) -> Verdict | None:
        ours = results.get((self.engine, op, self.case.name))
        theirs = {
            baseline: results[key]
            for baseline in self.baselines
            if (key := (baseline, op, self.case.name)) in results
        }
        if ours is None or not theirs:
            return None
        best, baseline = min((seconds, baseline) for baseline, seconds in theirs.items())
        name = f"{self.engine}, {self.case.name} {op}"
        if self.slack:
            goal, measured = f"{baseline} + {self.slack * 1e6:.0f} µs", f"{(ours - best) * 1e6:+.0f} µs"
            return Verdict(name, goal, measured, ours <= best + self.slack)
        return Verdict(
            name, f"{self.ratio:g} x {baseline}", f"{best / ours:.2f} x", best / ours >= self.ratio
        )


PLAIN_MAPPED = ("plain: memcpy", "plain: streaming stores")

TARGETS = (
    Target("crossdock: GPU", SMALL, ("plain: kernel",), slack=90e-6),
    Target("crossdock: GPU", LARGE, ("plain: kernel",), slack=90e-6),
    Target("crossdock: GPU", TINY, ("NIXL: GPU",)),
    Target("crossdock: GPU and pinned", SMALL, ("plain: contiguous, pinned",), 0.85),
    Target("crossdock: GPU and pinned", LARGE, ("plain: contiguous, pinned",), 0.9),
    Target("crossdock: GPU over TCP", SMALL, ("crossdock: TCP",), 0.8),
    Target("crossdock: GPU over TCP", LARGE, ("crossdock: TCP",), 0.8),
    Target("crossdock: NCCL", SMALL, ("torch: contiguous NCCL send",), 0.8),
    Target("crossdock: allocated", SMALL, PLAIN_MAPPED),
    Target("crossdock: allocated", LARGE, PLAIN_MAPPED),
    Target("crossdock: allocated", TINY, ("NIXL",), 4),
    Target("crossdock: ordinary", SMALL, ("NIXL",), 4),
    Target("crossdock: ordinary", LARGE, ("NIXL",), 2),
    Target("crossdock: ordinary", TINY, ("NIXL",), 2),
    Target("crossdock: TCP", SMALL, ("plain: tcp",), 0.9),
    Target("crossdock: TCP", LARGE, ("plain: tcp",), 0.9),
    Target("crossdock: TCP", TINY, ("NIXL: TCP",)),
    Target("crossdock: encrypted TCP", SMALL, ("NIXL: TCP",), 3),
    Target("crossdock: encrypted TCP", LARGE, ("NIXL: TCP",), 1.5),
    Target("NIXL on crossdock: GPU", SMALL, ("NIXL: GPU",), 50),
    Target("NIXL on crossdock: GPU", LARGE, ("NIXL: GPU",), 50),
    Target("NIXL on crossdock", SMALL, ("NIXL",), 3),
    Target("NIXL on crossdock", LARGE, ("NIXL",), 1.8),
    Target("NIXL on crossdock: TCP", SMALL, ("NIXL: TCP",), 4),
    Target("NIXL on crossdock: TCP", LARGE, ("NIXL: TCP",), 2),
)

# Each row has a figure of `overheads.measure`, its description, its bound, and a scale and unit to print.
BOUNDS = (
    ("ticket", "export, open and revoke", 200e-6, 1e6, "µs"),
    ("large ticket", "the same for 80 layers of 512 blocks", 2e-3, 1e6, "µs"),
    ("idle", "an idle endpoint", 0.01, 100, "% of a core"),
    ("idle agent", "an idle NIXL agent on crossdock", 0.01, 100, "% of a core"),
    ("memory", "an endpoint's own memory", 64 << 20, 2**-20, "MiB"),
    ("growth", "ten times the blocks", 11, 1, "x the time"),
)


def verdicts(results: Results, overheads: dict[str, float]) -> Iterator[Verdict]:
    for target in TARGETS:
        yield from filter(None, (target.judge(results, op) for op in OPS))
    for figure, description, bound, scale, unit in BOUNDS:
        if (value := overheads.get(figure)) is not None:
            yield Verdict(
                description, f"under {bound * scale:g} {unit}", f"{value * scale:.4g} {unit}", value < bound
            )
