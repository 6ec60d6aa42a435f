"""Times expert parallelism at DeepSeek-V3's shape, and compares the results with their targets."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from benchmarks.mps import mps
from benchmarks.verdicts import Verdict, conclude

# The times of DeepEP V1 (commit 567632d) in microseconds, with four ranks under MPS on one such GPU, and the
# same caps on SMs. They are recorded here because DeepEP needs a patch to run without a NIC.
DEEP_EP = {
    "H100": {"decode": 145, "prefill dispatch": 1411, "prefill combine": 1084},
    "H200": {"decode": 122, "prefill dispatch": 1092, "prefill combine": 845},
}
DEEP_EP_BUFFER_MIB = 1820
# Our case and call, DeepEP's figure, and how many times faster ours should be.
AGAINST_DEEP_EP = (
    ("decode:node", "round_trip", "decode", 2),
    ("decode:deep_ep", "round_trip", "decode", 1.7),
    ("prefill:node", "dispatch", "prefill dispatch", 1.5),
    ("prefill:node", "combine", "prefill combine", 2),
    ("prefill:deep_ep", "dispatch", "prefill dispatch", 1.5),
    ("prefill:deep_ep", "combine", "prefill combine", 2),
)
# Our case, that of commit 4001354, and how many times faster our round trip should be.
AGAINST_BASELINE = (
    ("token:node", "token:node", 1.6),
    ("decode:gpu", "decode:node", 0.5),
    ("prefill:gpu", "prefill:node", 0.5),
    ("decode:host", "decode:host", 2),
    ("prefill:host", "prefill:host", 2),
)


def measure(*options: str) -> Any:
    found = json.loads(
        subprocess.check_output([sys.executable, "-m", "crossdock", "bench", "ep", "--json", *options])
    )
    for figure in found["results"]:
        print(
            *(
                f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
                for name, value in figure.items()
            )
        )
    print(f"{found['device']}: {found['proxy_commands_per_second']:,.0f} proxy commands a second")
    return found


def time_cases(python: str, cases: list[str]) -> dict[str, Any]:
    output = subprocess.check_output(
        [python, "-m", "benchmarks.expert_cases", *dict.fromkeys(cases)], text=True
    )
    print(f"{python}:\n{output}")
    return {figures["case"]: figures for figures in map(json.loads, output.splitlines())}


def as_verdict(target: str, ours: float, theirs: float, who: str, goal: float) -> Verdict:
    return Verdict(target, f"{goal} x {who}", f"{theirs / ours:.2f} x ({ours:g} µs)", theirs / ours >= goal)


def on_gpu(baseline: str | None) -> Iterator[Verdict]:
    with mps():
        ours = time_cases(
            sys.executable, [*(row[0] for row in (*AGAINST_DEEP_EP, *AGAINST_BASELINE)), "token:gpu"]
        )
        old = time_cases(baseline, [row[1] for row in AGAINST_BASELINE]) if baseline else {}
    decode = ours["decode:node"]
    deep_ep = next((times for model, times in DEEP_EP.items() if model in decode["device"]), {})
    for case, call, theirs, goal in AGAINST_DEEP_EP if deep_ep else ():
        yield as_verdict(f"{case} {call}", ours[case][call], deep_ep[theirs], "DeepEP", goal)
    for case, theirs, goal in AGAINST_BASELINE if old else ():
        times = ours[case]["round_trip"], old[theirs]["round_trip"]
        yield as_verdict(f"{case} round_trip", *times, f"the baseline's {theirs}", goal)
    transfers = sum(ours[case]["transfers"] for case in ("decode:gpu", "prefill:gpu"))
    yield Verdict("GPU to GPU: transfers of the endpoint", "none", str(transfers), transfers == 0)
    mib, most = decode["buffer_MiB"], DEEP_EP_BUFFER_MIB / 8
    yield Verdict("decode: buffers", f"under {most:g} MiB", f"{mib} MiB", mib <= most)


def on_host() -> Iterator[Verdict]:
    for transport, goal in (("shm", 5), ("tcp", 3)):
        for figure in measure("--device=cpu", f"--transport={transport}")["results"]:
            ratio = figure["gloo_seconds"] / figure["seconds"]
            yield Verdict(
                f"{figure['tokens']} tokens over {transport}",
                f"{goal} x Gloo",
                f"{ratio:.1f} x",
                ratio >= goal,
            )


def run(
    device: Annotated[str, typer.Option(help="cpu or cuda")] = "cpu",
    baseline: Annotated[str | None, typer.Option(help="On a GPU: a Python that has commit 4001354.")] = None,
) -> None:
    """Exits 1 if a target is missed."""
    judged = list(on_gpu(baseline) if device == "cuda" else on_host())
    raise typer.Exit(conclude(judged))


if __name__ == "__main__":
    typer.run(run)
