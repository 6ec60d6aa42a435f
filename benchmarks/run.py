"""`python -m benchmarks`: times each engine in turn, and prints the figures and the targets."""

import ctypes
import dataclasses
import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import crossdock
import typer
from rich.console import Console
from rich.table import Table

from benchmarks import overheads, pair, plain, torch_nccl
from benchmarks.engines import Crossdock, Mooncake, Nixl, PackedNixl, Ucxx
from benchmarks.pair import Contender
from benchmarks.targets import verdicts
from benchmarks.verdicts import verdicts_table
from benchmarks.workload import CASES, LARGE, OPS, SMALL, TINY, Results

OVER_TCP = Contender("crossdock: TCP", partial(Crossdock, only="tcp"), "cpu", "cpu")
PLUGIN = partial(Nixl, backend="CROSSDOCK")
CONTENDERS = {
    "cpu": (
        Contender("crossdock: allocated", partial(Crossdock, allocated=True), "cpu", "cpu"),
        Contender("crossdock: ordinary", Crossdock, "cpu", "cpu"),
        OVER_TCP,
        Contender("crossdock: encrypted TCP", partial(Crossdock, only="tcp", encrypt=True), "cpu", "cpu"),
        Contender("crossdock: UCX, TCP", partial(Crossdock, only="ucx"), "cpu", "cpu"),
        Contender("NIXL", Nixl, "cpu", "cpu"),
        Contender("NIXL: packed", PackedNixl, "cpu", "cpu", (SMALL, LARGE)),
        Contender("NIXL: TCP", partial(Nixl, tcp=True), "cpu", "cpu"),
        Contender("NIXL on crossdock", PLUGIN, "cpu", "cpu"),
        Contender("NIXL on crossdock: TCP", partial(PLUGIN, tcp=True), "cpu", "cpu"),
        Contender("Mooncake: TCP", Mooncake, "cpu", "cpu"),
        Contender("UCXX", Ucxx, "cpu", "cpu"),
    ),
    "cuda": (
        Contender("crossdock: GPU", Crossdock, "cuda", "cuda"),
        Contender("crossdock: GPU and pinned", Crossdock, "cuda", "pinned", (SMALL, LARGE)),
        Contender(
            "crossdock: GPU over TCP", partial(Crossdock, only="tcp"), "cuda", "cuda", (TINY, SMALL, LARGE)
        ),
        Contender("crossdock: NCCL", partial(Crossdock, only="nccl"), "cuda", "cuda", (TINY, SMALL, LARGE)),
        dataclasses.replace(OVER_TCP, cases=(TINY, SMALL, LARGE)),
        Contender("NIXL: GPU", Nixl, "cuda", "cuda", (TINY, SMALL, LARGE)),
        Contender("NIXL: GPU, packed", PackedNixl, "cuda", "cuda", (SMALL, LARGE), needs_mps=True),
        Contender("NIXL on crossdock: GPU", PLUGIN, "cuda", "cuda", (TINY, SMALL, LARGE)),
    ),
}


def openssl_version() -> str:
    """Asks the copy of OpenSSL that the engine is linked to. A wheel's copy can't be asked."""
    library = ctypes.CDLL(crossdock._native.__file__)
    if not hasattr(library, "OpenSSL_version"):
        return "the wheel's OpenSSL"
    library.OpenSSL_version.restype = ctypes.c_char_p
    return str(library.OpenSSL_version(0).decode())


def hardware(device: str) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpus = [gpu["name"] for gpu in crossdock.info()["gpus"][:1]] if device == "cuda" else []
    processor = f"{len(models)} cores of {models[0]}" if models else "an unnamed processor"
    return ", ".join([*gpus, processor, openssl_version()])


def figures_table(results: Results) -> Table:
    table = Table("", "", *(case.name for case in CASES))
    for engine in dict.fromkeys(engine for engine, _, _ in results):
        for op in OPS:
            cells = []
            for case in CASES:
                seconds = results.get((engine, op, case.name))
                rate = "" if seconds is None or case is TINY else f", {case.nbytes / seconds / 1e9:.4g} GB/s"
                cells.append("" if seconds is None else f"{seconds * 1e6:,.1f} µs{rate}")
            table.add_row(engine, op, *cells)
    return table


def run(
    device: Annotated[str, typer.Option(help="cpu or cuda")] = "cpu",
    only: Annotated[str, typer.Option(help="A pattern for the contenders, 'plain' and 'overheads'.")] = "",
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Moves 16,384 scattered blocks between two processes. Exits 1 if a run fails or a target is missed."""
    if device not in CONTENDERS:
        raise typer.BadParameter("the device must be cpu or cuda")
    results = plain.measure(device) if re.search(only, "plain") else {}
    if device == "cuda" and re.search(only, torch_nccl.NAME):
        results |= torch_nccl.measure()
    failed = []
    for contender in CONTENDERS[device]:
        if re.search(only, contender.name):
            print(f"running {contender.name}", file=sys.stderr)
            try:
                results |= pair.measure(contender)
            except (EOFError, TimeoutError):
                failed.append(contender.name)
    costs = overheads.measure() if device == "cpu" and re.search(only, "overheads") else {}
    judged = list(verdicts(results, costs))

    if as_json:
        rows = [
            {"engine": engine, "op": op, "case": case, "seconds": seconds}
            for (engine, op, case), seconds in results.items()
        ]
        print(
            json.dumps(
                {
                    "hardware": hardware(device),
                    "figures": rows,
                    "targets": [dataclasses.asdict(verdict) for verdict in judged],
                }
            )
        )
    else:
        Console(width=140).print(hardware(device), figures_table(results), verdicts_table(judged))
    if failed:
        print(f"These did not finish: {', '.join(failed)}", file=sys.stderr)
    raise typer.Exit(0 if not failed and all(verdict.met for verdict in judged) else 1)
