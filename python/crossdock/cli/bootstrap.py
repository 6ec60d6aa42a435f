"""How the two sides of `bench` and `check` find each other."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

import crossdock
from crossdock._runtime.address import split_address
from crossdock.cli.output import ERROR_PREFIX, console, print_json

DEFAULT_PORT = 18520
CONNECT_SECONDS = 30
EXIT_SECONDS = 5  # for a second process that has failed to say why

Listen = Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="Serve one run to another host.")]
Connect = Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="Run against a listening host.")]
Transports = Annotated[list[str] | None, typer.Option(help="Allow only this transport. May be repeated.")]


def own_host(listen: str | None, connect: str | None) -> str | None:
    """Where this side's endpoints listen."""
    if listen is not None and connect is not None:
        raise typer.BadParameter("give --listen on one host and --connect on the other")
    if listen is not None:
        return split_address(listen, DEFAULT_PORT)[0]
    return "127.0.0.1" if connect is None else None


def await_visitor(command: str, listen: str, endpoint: crossdock.Endpoint, as_json: bool) -> socket.socket:
    """Says how to reach this host, by the endpoint's address, and takes the first who connects."""
    host, port = split_address(listen, DEFAULT_PORT)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        address = f"{endpoint.address.rpartition(':')[0]}:{listener.getsockname()[1]}"
        if as_json:
            print_json({"listening": address})
        else:
            console.print(
                f"Listening. On the other host, run: crossdock {command} --connect {address}", soft_wrap=True
            )
        return listener.accept()[0]


def _dial(command: str, address: str) -> socket.socket:
    try:
        return socket.create_connection(split_address(address, DEFAULT_PORT), CONNECT_SECONDS)
    except OSError as error:
        raise crossdock.Error(
            f"cannot reach {address} ({error}); is `crossdock {command} --listen` running there?"
        ) from None


@contextmanager
def visit(command: str, address: str | None, options: list[str]) -> Iterator[socket.socket]:
    """With no address, it starts the other side on this host, with those options."""
    if address is not None:
        with _dial(command, address) as connection:
            yield connection
        return
    arguments = [sys.executable, "-m", "crossdock", command, "--json", "--listen", "127.0.0.1:0", *options]
    with (
        open(os.memfd_create("stderr"), "w+", errors="replace") as log,
        subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=log) as server,
    ):
        try:
            if not (line := server.stdout.readline() if server.stdout else b""):
                server.wait()
                raise EOFError
            with _dial(command, json.loads(line)["listening"]) as connection:
                yield connection
        except (EOFError, ConnectionError, crossdock.PeerLost):
            with suppress(subprocess.TimeoutExpired):
                server.wait(EXIT_SECONDS)
            if not (status := server.returncode):
                raise
            log.seek(0)
            _, said, cause = log.read().rpartition(ERROR_PREFIX)
            cause = cause if said and status > 0 else _describe_exit(status)
            raise crossdock.Error(f"the second process failed: {cause}") from None
        finally:
            server.kill()
        log.seek(0)
        sys.stderr.write(log.read())  # its warnings


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, as happens when the machine is out of memory"
    return f"it ended with signal {-status}" if status < 0 else f"it ended with status {status}"
