"""The TCP connection over which the two sides of `bench` and `check` exchange tickets.

The server is the side that has `--listen`. The client runs the transfers and prints the report. A client
with no `--connect` starts its own server, as a second process on this host.
"""

import json
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import typer

import crossdock
from crossdock._runtime.address import split_address
from crossdock.cli.listening import listen_on
from crossdock.cli.output import ERROR_PREFIX, print_result

DEFAULT_PORT = 18520
LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 30
# How long a local server that has failed may take to print its error and exit.
EXIT_SECONDS = 5


def endpoint_host(listen: str | None, connect: str | None) -> str | None:
    """Returns the `listen` argument for this side's endpoints."""
    if listen is not None and connect is not None:
        raise typer.BadParameter("give --listen on one host and --connect on the other")
    if listen is not None:
        return split_address(listen, DEFAULT_PORT)[0]
    return LOOPBACK if connect is None else None


def accept_client(command: str, listen: str, endpoint: crossdock.Endpoint, as_json: bool) -> socket.socket:
    """Prints the address to connect to, and returns the first connection."""
    with listen_on(listen, DEFAULT_PORT) as listener:
        # The listener's host may be 0.0.0.0, so print the host that the endpoint gives to its peers.
        address = f"{endpoint.address.rpartition(':')[0]}:{listener.getsockname()[1]}"
        advice = f"Listening. On the other host, run: crossdock {command} --connect {address}"
        print_result({"listening": address}, advice, as_json)
        return listener.accept()[0]


@contextmanager
def connect_to_server(command: str, address: str | None, local_options: list[str]) -> Iterator[socket.socket]:
    """With no `address`, starts a server on this host and passes it `local_options`."""
    server = _local_server(command, local_options) if address is None else nullcontext(address)
    with server as listening, _connect(command, listening) as connection:
        yield connection


def _connect(command: str, address: str) -> socket.socket:
    try:
        return socket.create_connection(split_address(address, DEFAULT_PORT), CONNECT_SECONDS)
    except OSError as error:
        raise crossdock.Error(
            f"cannot reach {address} ({error}); is `crossdock {command} --listen` running there?"
        ) from None


@contextmanager
def _local_server(command: str, options: list[str]) -> Iterator[str]:
    """Yields the server's address. If the server fails, its error replaces the client's lost connection."""
    arguments = [sys.executable, "-m", "crossdock", command, "--json", "--listen", f"{LOOPBACK}:0", *options]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=log) as server,
    ):
        try:
            if not (line := server.stdout.readline() if server.stdout else b""):
                server.wait()
                raise EOFError
            yield json.loads(line)["listening"]
        except (EOFError, ConnectionError, crossdock.PeerLost):
            with suppress(subprocess.TimeoutExpired):
                server.wait(EXIT_SECONDS)
            if not (status := server.returncode):
                raise
            log.seek(0)
            raise crossdock.Error(
                f"the second process failed: {_describe_exit(status, log.read())}"
            ) from None
        finally:
            server.kill()
        log.seek(0)
        sys.stderr.write(log.read())  # Pass on the server's warnings.


def _describe_exit(status: int, log: str) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, as happens when the machine is out of memory"
    if status < 0:
        return f"it ended with signal {-status}"
    _, has_error, error = log.rpartition(ERROR_PREFIX)
    return error if has_error else f"it ended with status {status}"
