"""The options of `crossdock check`, and its report."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import crossdock
from crossdock.cli import bootstrap
from crossdock.cli.check.machine import describe_machine
from crossdock.cli.check.messages import MessageStream
from crossdock.cli.check.sides import run_client, run_server
from crossdock.cli.check.verification import ScratchBuffer, TransportResult
from crossdock.cli.options import Connect, JsonFlag, Listen, Transports, transport_names
from crossdock.cli.output import console, error_console, print_json, print_table, printable

# Each side fills and reads its own memory through these.
WITHIN_A_PROCESS = ("cuda_ipc", "shm")


def check_transports(
    listen: Listen = None,
    connect: Connect = None,
    device: Annotated[
        str | None, typer.Option(help="cuda:N, or cpu to leave the GPU out. The first GPU by default.")
    ] = None,
    transport: Transports = None,
    pool_mib: Annotated[int, typer.Option(min=1, help="Each side's memory, of each kind.")] = 64,
    report: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write a report for a bug to this file. It holds no key."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Try every transport between two hosts, with host and GPU memory, and check every byte."""
    report = report and _report_path(report, listen)
    host, machine = bootstrap.endpoint_host(listen, connect), describe_machine()
    wanted = _known_transports(transport_names(transport) or [], machine)
    if host == bootstrap.LOOPBACK:
        # Both sides are on this host. NCCL lets two ranks share a GPU only if their host ids differ.
        os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")
    device = device or ("cuda:0" if machine["gpus"] else "cpu")
    usable = [row["name"] for row in machine["transports"] if row["usable"]]
    served = [name for name in usable if not wanted or name in (*wanted, *WITHIN_A_PROCESS)]
    with crossdock.Endpoint(listen=host, transports=served) as endpoint:
        buffers = {
            name.partition(":")[0]: ScratchBuffer(endpoint, pool_mib << 20, name)
            for name in dict.fromkeys(["cpu", device])
        }
        if listen is not None:
            with (
                bootstrap.accept_client("check", listen, endpoint, as_json) as connection,
                suppress(EOFError),
            ):
                run_server(MessageStream(connection), endpoint, buffers, machine)
            return
        options = [f"--device={device}", f"--pool-mib={pool_mib}"]
        options += [f"--transport={name}" for name in wanted]
        try:
            with (
                bootstrap.connect_to_server("check", connect, options) as connection,
                error_console.status("Checking"),
            ):
                results, server = run_client(MessageStream(connection), host, wanted or usable, buffers)
        except EOFError:
            raise crossdock.Error("the other side hung up") from None
    whole = {"results": [asdict(result) for result in results], "client": machine, "server": server}
    if as_json:
        print_json(whole)
    else:
        _print_results(results)
    if report is not None:
        report.write_text(json.dumps(whole, indent=2) + "\n")
    elif not as_json:
        console.print("To report a bug, run this again with --report FILE, and attach that file.")
    raise typer.Exit(0 if _passed(results, required=wanted) else 1)


def _report_path(given: Path, listen: str | None) -> Path:
    """Checks the path before the run, because the listening side serves only one."""
    if listen is not None:
        raise typer.BadParameter("give --report on the host that has --connect; it describes both hosts")
    path = given.expanduser()
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise typer.BadParameter(f"cannot write the report to {str(path)!r}")
    return path


def _known_transports(names: list[str], machine: dict[str, Any]) -> list[str]:
    """Refuses a word such as "all", which would let one transport pass the check for another."""
    known = [row["name"] for row in machine["transports"]]
    for name in names:
        if name not in known:
            raise ValueError(f"the transport {name!r} is not one of {', '.join(known)}")
    return names


def _passed(results: list[TransportResult], required: list[str]) -> bool:
    working = {result.transport for result in results if result.verdict == "ok"}
    failed = any(result.verdict == "failed" for result in results)
    return bool(working) and working.issuperset(required) and not failed


def _print_results(results: list[TransportResult]) -> None:
    rows = [
        [
            result.transport,
            result.device,
            "FAILED" if result.verdict == "failed" else result.verdict,
            f"{result.bytes_per_second / 1e9:.2f}" if result.bytes_per_second else "",
            printable(result.detail),
        ]
        for result in results
    ]
    print_table(
        "Reads, writes and atomics; every byte checked", ["Transport", "Device", "", "GB/s", ""], rows
    )
