"""Runs `crossdock bench ep` at DeepSeek-V3's shape, and compares the results with their targets."""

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
    "H100": {"FP8 dispatch and BF16 combine": 145, "dispatch": 1411, "combine": 1084},
    "H200": {"FP8 dispatch and BF16 combine": 122, "dispatch": 1092, "combine": 845},
}
DEEP_EP_BUFFER_MIB = 1820
# How many times faster than DeepEP each call should be.
GOALS = {
    "FP8 dispatch and BF16 combine": 1.3,
    "dispatch": 1.5,
    "combine from routed.output": 1.5,
    "combine from another tensor": 1.1,
}


def against_deep_ep(target: str, device: str, what: str, seconds: float) -> Iterator[Verdict]:
    """Yields one verdict if the call has a goal and DeepEP was timed on such a GPU, and otherwise none."""
    theirs = next((times for model, times in DEEP_EP.items() if model in device), {})
    if theirs and (goal := GOALS.get(what)):
        ratio = theirs[what.partition(" from")[0]] / (seconds * 1e6)
        yield Verdict(target, f"{goal} x DeepEP", f"{ratio:.2f} x", ratio >= goal)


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


def on_gpu() -> Iterator[Verdict]:
    with mps():
        found = measure("--device=cuda:0", "--ranks=4")
    for figure in found["results"]:
        what = figure["what"]
        yield from against_deep_ep(f"{figure['phase']}: {what}", found["device"], what, figure["seconds"])
    mib, most = found["results"][0]["buffer_bytes"] / 2**20, DEEP_EP_BUFFER_MIB / 8
    yield Verdict("decode: buffers", f"under {most:g} MiB", f"{mib:.0f} MiB", mib <= most)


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


def run(device: Annotated[str, typer.Option(help="cpu or cuda")] = "cpu") -> None:
    """Exits 1 if a target is missed."""
    judged = list(on_gpu() if device == "cuda" else on_host())
    raise typer.Exit(conclude(judged))


if __name__ == "__main__":
    typer.run(run)
