"""`crossdock check`: its options, and what the two sides say to each other."""

import json
import os
import socket
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

import crossdock
from crossdock.cli import bootstrap
from crossdock.cli.check.verification import Outcome, Scratch, digest, try_transport
from crossdock.cli.output import JsonFlag, errors, print_json, print_table, printable

MAX_LINE_BYTES = 1 << 16
GPU_ONLY = ("cuda_ipc", "nccl")


class _Line:
    """JSON objects over a socket."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._stream = connection.makefile("rb", buffering=0)

    def send(self, **fields: Any) -> None:
        self._connection.sendall(json.dumps(fields).encode() + b"\n")

    def receive(self, **kinds: type) -> list[Any]:
        """The fields of those names and types. Raises EOFError once the other side has hung up."""
        if not (line := self._stream.readline(MAX_LINE_BYTES)):
            raise EOFError
        fields = json.loads(line)
        if not isinstance(fields, dict) or not all(
            isinstance(fields.get(name), kinds[name]) for name in kinds
        ):
            raise crossdock.Error("the other side is not `crossdock check`")
        return [fields[name] for name in kinds]


def _serve(line: _Line, endpoint: crossdock.Endpoint, scratches: dict[str, Scratch]) -> None:
    line.send(
        **{
            kind: endpoint.export(scratches[kind].region).hex() if kind in scratches else ""
            for kind in ("cpu", "cuda")
        }
    )
    while True:
        kind, seed = line.receive(kind=str, seed=int)
        if kind not in scratches:
            raise crossdock.Error("the other side asks for memory that it wasn't given")
        before = digest(scratches[kind].load())
        scratches[kind].fill(seed)
        line.send(digest=before)


def _run(
    line: _Line, host: str | None, transports: list[str], scratches: dict[str, Scratch]
) -> list[Outcome]:
    def turn_over(kind: str, seed: int) -> str:
        line.send(kind=kind, seed=seed)
        return str(line.receive(digest=str)[0])

    tickets = dict(zip(("cpu", "cuda"), line.receive(cpu=str, cuda=str), strict=True))
    return [
        try_transport(transport, host, scratch, bytes.fromhex(tickets[kind]), partial(turn_over, kind))
        for transport in transports
        for kind, scratch in scratches.items()
        if tickets[kind] and (kind == "cuda" or transport not in GPU_ONLY)
    ]


def _report(outcomes: list[Outcome], as_json: bool) -> None:
    if as_json:
        print_json({"results": [asdict(outcome) for outcome in outcomes]})
        return
    rows = [
        [
            outcome.transport,
            outcome.device,
            "FAILED" if outcome.verdict == "failed" else outcome.verdict,
            f"{outcome.bytes_per_second / 1e9:.2f}" if outcome.bytes_per_second else "",
            printable(outcome.detail),
        ]
        for outcome in outcomes
    ]
    print_table(
        "Reads, writes and atomics; every byte checked", ["Transport", "Device", "", "GB/s", ""], rows
    )


def check_transports(
    listen: bootstrap.Listen = None,
    connect: bootstrap.Connect = None,
    device: Annotated[
        str | None, typer.Option(help="cuda:N, or cpu to leave the GPU out. The first GPU by default.")
    ] = None,
    transport: bootstrap.Transports = None,
    pool_mib: Annotated[int, typer.Option(min=1, help="Each side's memory, of each kind.")] = 64,
    as_json: JsonFlag = False,
) -> None:
    """Try every transport between two hosts, with host and GPU memory, and check every byte."""
    host, found = bootstrap.own_host(listen, connect), crossdock.info()
    if host == "127.0.0.1":
        # Both sides are here. NCCL lets two ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")
    device = device or ("cuda:0" if found["gpus"] else "cpu")
    usable = [row["name"] for row in found["transports"] if row["usable"]]
    with crossdock.Endpoint(listen=host, transports=usable) as endpoint:
        scratches = {
            name.partition(":")[0]: Scratch(endpoint, pool_mib << 20, name)
            for name in dict.fromkeys(["cpu", device])
        }
        try:
            if listen is not None:
                with bootstrap.await_visitor("check", listen, endpoint, as_json) as connection:
                    _serve(_Line(connection), endpoint, scratches)
            options = [f"--device={device}", f"--pool-mib={pool_mib}"]
            with bootstrap.visit("check", connect, options) as connection, errors.status("Checking"):
                outcomes = _run(_Line(connection), host, transport or usable, scratches)
        except EOFError:
            if listen is not None:
                return
            raise crossdock.Error("the other side hung up") from None
    _report(outcomes, as_json)
    verdicts = {outcome.verdict for outcome in outcomes}
    missed = transport and {outcome.transport for outcome in outcomes if outcome.verdict == "ok"} != set(
        transport
    )
    raise typer.Exit(1 if "failed" in verdicts or "ok" not in verdicts or missed else 0)
