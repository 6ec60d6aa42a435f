"""The options of `crossdock check`, its server and client, and its report."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import crossdock
from crossdock.cli import bootstrap
from crossdock.cli.check.machine import describe_machine
from crossdock.cli.check.messages import Digest, Machine, MessageStream, Refill, Tickets
from crossdock.cli.check.verification import ScratchBuffer, TransportResult, digest, verify_transport
from crossdock.cli.options import Connect, JsonFlag, Listen, Transports
from crossdock.cli.output import console, error_console, print_json, print_table, printable

GPU_ONLY = ("cuda_ipc", "nccl")
# Each side fills and reads its own memory through these.
WITHIN_A_PROCESS = ("cuda_ipc", "shm")

# One side's buffers, by device type: "cpu" and "cuda".
Buffers = dict[str, ScratchBuffer]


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
    if report is not None and listen is not None:
        raise typer.BadParameter("give --report on the host that has --connect; it describes both hosts")
    host, machine = bootstrap.endpoint_host(listen, connect), describe_machine()
    if host == bootstrap.LOOPBACK:
        # Both sides are on this host. NCCL lets two ranks share a GPU only if their host ids differ.
        os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")
    device = device or ("cuda:0" if machine["gpus"] else "cpu")
    usable = [row["name"] for row in machine["transports"] if row["usable"]]
    served = [name for name in usable if not transport or name in (*transport, *WITHIN_A_PROCESS)]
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
                _run_server(MessageStream(connection), endpoint, buffers, machine)
            return
        options = [f"--device={device}", f"--pool-mib={pool_mib}"]
        options += [f"--transport={name}" for name in transport or []]
        try:
            with (
                bootstrap.connect_to_server("check", connect, options) as connection,
                error_console.status("Checking"),
            ):
                results, server = _run_client(MessageStream(connection), host, transport or usable, buffers)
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
    raise typer.Exit(0 if _passed(results, required=transport or []) else 1)


def _run_server(
    stream: MessageStream, endpoint: crossdock.Endpoint, buffers: Buffers, machine: dict[str, Any]
) -> None:
    """Raises EOFError when the client has finished."""
    stream.send(Tickets({name: endpoint.export(buffer.region) for name, buffer in buffers.items()}))
    stream.send(Machine(json.dumps(machine)))
    while True:
        request = stream.receive(Refill)
        if (buffer := buffers.get(request.device_type)) is None:
            raise crossdock.Error("the other side asks for memory that it wasn't given")
        reply = Digest(digest(buffer.load()))
        buffer.fill(request.seed)
        stream.send(reply)


def _run_client(
    stream: MessageStream, host: str | None, transports: list[str], buffers: Buffers
) -> tuple[list[TransportResult], Any]:
    """Returns the results, and the server's description of its machine."""

    def refill_remote(device_type: str, seed: int) -> str:
        stream.send(Refill(device_type, seed))
        return stream.receive(Digest).sha256

    tickets = stream.receive(Tickets).by_device_type
    try:
        server = json.loads(stream.receive(Machine).description)
    except (ValueError, RecursionError):
        raise crossdock.Error("the other side's description of its machine is not JSON") from None
    results = [
        verify_transport(transport, host, buffer, tickets[device_type], partial(refill_remote, device_type))
        for transport in transports
        for device_type, buffer in buffers.items()
        if device_type in tickets and (device_type == "cuda" or transport not in GPU_ONLY)
    ]
    return results, server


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
