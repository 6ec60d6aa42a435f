"""The options of `crossdock bench`, its server and client, and its report."""

import socket
from dataclasses import asdict
from typing import Annotated

import typer
from rich.progress import track

import crossdock
from crossdock.cli import bootstrap
from crossdock.cli.bench.timing import Measurement, cases_for, measure
from crossdock.cli.memory_pool import MemoryPool
from crossdock.cli.options import Connect, JsonFlag, Listen, Transports, transport_names
from crossdock.cli.output import error_console, format_bytes, print_json, print_table, printable

MAX_TICKET_BYTES = 4096


def bench_transfers(
    context: typer.Context,
    listen: Listen = None,
    connect: Connect = None,
    device: Annotated[str, typer.Option(help="Where this side's memory is: cpu, pinned or cuda:N.")] = "cpu",
    ordinary: Annotated[
        bool, typer.Option("--ordinary", help="Register a numpy array, instead of allocating.")
    ] = False,
    transport: Transports = None,
    block_size: Annotated[
        list[int] | None, typer.Option(min=1, help="In bytes; 4096 and 32768 by default. May be repeated.")
    ] = None,
    pool_mib: Annotated[int, typer.Option(min=1, help="Each side's memory.")] = 512,
    seconds: Annotated[float, typer.Option(min=0, help="How long to repeat each row.")] = 0.5,
    as_json: JsonFlag = False,
) -> None:
    """Time writes and reads of scattered blocks, between two local processes or two hosts."""
    if context.invoked_subcommand:
        _refuse_options_before_subcommand(context)
        return
    if ordinary and device != "cpu":
        raise typer.BadParameter("--ordinary is for --device cpu")
    host = bootstrap.endpoint_host(listen, connect)
    with crossdock.Endpoint(listen=host, transports=transport_names(transport)) as endpoint:
        pool = MemoryPool(endpoint, pool_mib << 20, device, ordinary)
        if listen is not None:
            with bootstrap.accept_client("bench", listen, endpoint, as_json) as connection:
                _run_server(connection, pool)
        else:
            options = [f"--device={device}", f"--pool-mib={pool_mib}", *["--ordinary"] * ordinary]
            with bootstrap.connect_to_server("bench", connect, options) as connection:
                _run_client(connection, pool, block_size or [4096, 32768], seconds, as_json)


def _refuse_options_before_subcommand(context: typer.Context) -> None:
    """In `bench --json ep`, the option goes to `bench`, and `ep` would silently run without it."""
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if source is not None and source.name == "COMMANDLINE":
            name = context.invoked_subcommand
            raise typer.BadParameter(f"{option.opts[0]} is before `{name}`; give its options after it")


def _run_server(connection: socket.socket, pool: MemoryPool) -> None:
    """Sends a ticket for the pool, and waits until the client hangs up."""
    connection.sendall(pool.endpoint.export(pool.region))
    connection.shutdown(socket.SHUT_WR)
    connection.recv(1)


def _run_client(
    connection: socket.socket, pool: MemoryPool, block_sizes: list[int], seconds: float, as_json: bool
) -> None:
    with connection.makefile("rb") as stream:
        remote = pool.endpoint.open(stream.read(MAX_TICKET_BYTES))
    cases = track(
        cases_for(block_sizes, min(pool.region.nbytes, remote.nbytes)),
        "Measuring",
        console=error_console,
        transient=True,
        disable=not error_console.is_terminal,
    )
    _print_report(remote.peer, [measure(pool, remote, case, seconds) for case in cases], as_json)


def _print_report(peer: crossdock.Peer, results: list[Measurement], as_json: bool) -> None:
    if as_json:
        print_json({"peer": peer.name, "results": [asdict(result) for result in results]})
        return
    rows = [
        [
            result.operation,
            f"{result.blocks:,} x {format_bytes(result.block_size)}",
            f"{result.transport} ({result.path})",
            f"{result.seconds * 1e6:,.1f}",
            f"{result.bytes_per_second / 1e9:.2f}",
        ]
        for result in results
    ]
    print_table(
        f"With {printable(peer.name)}; medians, bytes checked",
        ["", "Blocks", "Transport", "µs", "GB/s"],
        rows,
    )
