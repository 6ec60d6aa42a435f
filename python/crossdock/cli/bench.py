"""`crossdock bench`: its options, and how the two sides find each other."""

import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated
from urllib.parse import urlsplit

import typer
from rich.progress import track

import crossdock
from crossdock.cli.measure import Figure, Pool, cases_for, measure
from crossdock.cli.output import JsonFlag, console, errors, in_bytes, print_json, print_table, printable

DEFAULT_PORT = 18520
MAX_TICKET_BYTES = 4096
CONNECT_SECONDS = 30


def _split(address: str) -> tuple[str, int]:
    parts = urlsplit(f"//{address}")
    if not parts.hostname:
        raise ValueError(f"expected HOST or HOST:PORT, with an IPv6 host in brackets, not {address!r}")
    return parts.hostname, DEFAULT_PORT if parts.port is None else parts.port


def _serve(endpoint: crossdock.Endpoint, pool: Pool, host: str, port: int, as_json: bool) -> None:
    """Gives a ticket to the first who connects, and serves until they hang up."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        address = f"{endpoint.address.rpartition(':')[0]}:{listener.getsockname()[1]}"
        if as_json:
            print_json({"listening": address})
        else:
            console.print(
                f"Listening. On the other host, run: crossdock bench --connect {address}", soft_wrap=True
            )
        connection, _ = listener.accept()
    with connection:
        connection.sendall(endpoint.export(pool.region))
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


@contextmanager
def _local_server(options: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "crossdock", "bench", "--json", "--listen", "127.0.0.1:0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            line = server.stdout.readline() if server.stdout else b""
            if not line:
                raise crossdock.Error("the second process did not start")
            yield json.loads(line)["listening"]
        finally:
            server.kill()


def _run_against(
    address: str, endpoint: crossdock.Endpoint, pool: Pool, sizes: list[int], seconds: float, as_json: bool
) -> None:
    try:
        connection = socket.create_connection(_split(address), CONNECT_SECONDS)
    except OSError as error:
        raise crossdock.Error(
            f"cannot reach {address} ({error}); is `crossdock bench --listen` running there?"
        ) from None
    with connection, connection.makefile("rb") as stream:
        remote = endpoint.open(stream.read(MAX_TICKET_BYTES))
        cases = cases_for(sizes, min(pool.region.nbytes, remote.nbytes))
        shown = track(cases, "Measuring", console=errors, transient=True, disable=not errors.is_terminal)
        figures = [measure(pool, remote, case, seconds) for case in shown]
    _report(remote.peer, figures, as_json)


def _report(peer: crossdock.Peer, figures: list[Figure], as_json: bool) -> None:
    if as_json:
        print_json({"peer": peer.name, "results": [asdict(figure) for figure in figures]})
        return
    rows = [
        [
            figure.op,
            f"{figure.blocks:,} x {in_bytes(figure.block_bytes)}",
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


def bench(
    listen: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Serve one run to another host.")
    ] = None,
    connect: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Measure against a listening host.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where this side's memory is: cpu, pinned or cuda:N.")] = "cpu",
    ordinary: Annotated[
        bool, typer.Option("--ordinary", help="Register a numpy array, instead of allocating.")
    ] = False,
    transport: Annotated[
        list[str] | None, typer.Option(help="Allow only this transport. May be repeated.")
    ] = None,
    block_size: Annotated[
        list[int] | None, typer.Option(min=1, help="In bytes; 4096 and 32768 by default. May be repeated.")
    ] = None,
    pool_mib: Annotated[int, typer.Option(min=1, help="Each side's memory.")] = 512,
    seconds: Annotated[float, typer.Option(min=0, help="How long to repeat each row.")] = 0.5,
    as_json: JsonFlag = False,
) -> None:
    """Time writes and reads of scattered blocks, between two local processes or two hosts."""
    if listen is not None and connect is not None:
        raise typer.BadParameter("give --listen on one host and --connect on the other")
    if ordinary and device != "cpu":
        raise typer.BadParameter("--ordinary is for --device cpu")
    host, port = ("127.0.0.1", 0) if listen is None else _split(listen)
    with crossdock.Endpoint(listen=None if connect else host, transports=transport or None) as endpoint:
        pool = Pool(endpoint, pool_mib << 20, device, ordinary)
        sizes = block_size or [4096, 32768]
        if listen is not None:
            _serve(endpoint, pool, host, port, as_json)
        elif connect is not None:
            _run_against(connect, endpoint, pool, sizes, seconds, as_json)
        else:
            with _local_server(
                [f"--device={device}", f"--pool-mib={pool_mib}", *["--ordinary"] * ordinary]
            ) as address:
                _run_against(address, endpoint, pool, sizes, seconds, as_json)
