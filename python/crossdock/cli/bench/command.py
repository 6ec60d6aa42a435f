"""`crossdock bench`: its options and its report."""

import socket
from dataclasses import asdict
from typing import Annotated

import typer
from rich.progress import track

import crossdock
from crossdock.cli import bootstrap
from crossdock.cli.bench.timing import Figure, cases_for, measure
from crossdock.cli.memory_pool import Pool
from crossdock.cli.output import JsonFlag, errors, in_bytes, print_json, print_table, printable

MAX_TICKET_BYTES = 4096


def _serve(connection: socket.socket, pool: Pool) -> None:
    connection.sendall(pool.endpoint.export(pool.region))
    connection.shutdown(socket.SHUT_WR)
    connection.recv(1)


def _run(connection: socket.socket, pool: Pool, sizes: list[int], seconds: float, as_json: bool) -> None:
    with connection.makefile("rb") as stream:
        remote = pool.endpoint.open(stream.read(MAX_TICKET_BYTES))
    cases = cases_for(sizes, min(pool.region.nbytes, remote.nbytes))
    shown = track(cases, "Measuring", console=errors, transient=True, disable=not errors.is_terminal)
    _report(remote.peer, [measure(pool, remote, case, seconds) for case in shown], as_json)


def _report(peer: crossdock.Peer, figures: list[Figure], as_json: bool) -> None:
    if as_json:
        print_json({"peer": peer.name, "results": [asdict(figure) for figure in figures]})
        return
    rows = [
        [
            figure.operation,
            f"{figure.blocks:,} x {in_bytes(figure.block_size)}",
            f"{figure.transport} ({figure.path})",
            f"{figure.seconds * 1e6:,.1f}",
            f"{figure.bytes_per_second / 1e9:.2f}",
        ]
        for figure in figures
    ]
    print_table(
        f"With {printable(peer.name)}; medians, bytes checked",
        ["", "Blocks", "Transport", "µs", "GB/s"],
        rows,
    )


def _refuse_own_options(context: typer.Context) -> None:
    """A subcommand would never see them."""
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if source is not None and source.name == "COMMANDLINE":
            name = context.invoked_subcommand
            raise typer.BadParameter(f"{option.opts[0]} is before `{name}`; give its options after it")


def bench_transfers(
    context: typer.Context,
    listen: bootstrap.Listen = None,
    connect: bootstrap.Connect = None,
    device: Annotated[str, typer.Option(help="Where this side's memory is: cpu, pinned or cuda:N.")] = "cpu",
    ordinary: Annotated[
        bool, typer.Option("--ordinary", help="Register a numpy array, instead of allocating.")
    ] = False,
    transport: bootstrap.Transports = None,
    block_size: Annotated[
        list[int] | None, typer.Option(min=1, help="In bytes; 4096 and 32768 by default. May be repeated.")
    ] = None,
    pool_mib: Annotated[int, typer.Option(min=1, help="Each side's memory.")] = 512,
    seconds: Annotated[float, typer.Option(min=0, help="How long to repeat each row.")] = 0.5,
    as_json: JsonFlag = False,
) -> None:
    """Time writes and reads of scattered blocks, between two local processes or two hosts."""
    if context.invoked_subcommand:
        _refuse_own_options(context)
        return
    if ordinary and device != "cpu":
        raise typer.BadParameter("--ordinary is for --device cpu")
    with crossdock.Endpoint(
        listen=bootstrap.own_host(listen, connect), transports=transport or None
    ) as endpoint:
        pool = Pool(endpoint, pool_mib << 20, device, ordinary)
        if listen is not None:
            with bootstrap.await_visitor("bench", listen, endpoint, as_json) as connection:
                _serve(connection, pool)
        else:
            options = [f"--device={device}", f"--pool-mib={pool_mib}", *["--ordinary"] * ordinary]
            with bootstrap.visit("bench", connect, options) as connection:
                _run(connection, pool, block_size or [4096, 32768], seconds, as_json)
