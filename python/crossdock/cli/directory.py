"""`crossdock directory`, which serves a directory of workers, or makes a key for one."""

import logging
import os
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import crossdock
from crossdock._runtime.address import join_address, split_address
from crossdock.cli.options import JsonFlag
from crossdock.cli.output import print_result, printable


def serve_directory(
    listen: Annotated[
        str, typer.Option(metavar="HOST[:PORT]", help="Where to serve. The port is 18521 unless given.")
    ] = "127.0.0.1",
    key_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The key that clients need; ~/.crossdock/directory.key by default."
        ),
    ] = None,
    new_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a key to this new file, and exit.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="Seconds without a heartbeat until a worker drops out.")
    ] = 10,
    as_json: JsonFlag = False,
) -> None:
    """Serve a directory in which workers register, and find each other."""
    import crossdock.directory as service  # Imported late, so that other commands work without pyzmq.

    if new_key is not None:
        if key_file is not None:
            raise typer.BadParameter("make the key with --new-key, and then serve with --key-file")
        _write_key(new_key.expanduser(), service.new_key(), as_json)
        return

    _allow_many_connections()
    key_file = service.make_default_key_file() if key_file is None else key_file.expanduser()
    key = service.read_key(key_file)
    logging.getLogger("crossdock.directory").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    address = join_address(*split_address(listen, service.DEFAULT_PORT))
    with suppress(KeyboardInterrupt), service.Server(address, key=key, timeout=timeout) as server:
        text = f"Listening on {server.address}. Clients need the key in {printable(str(key_file))}."
        print_result({"listening": server.address}, text, as_json)
        while True:
            time.sleep(1)  # signal.pause() would not return if another thread received the signal.


def _write_key(path: Path, key: str, as_json: bool) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise crossdock.Error(f"{str(path)!r} exists; remove it, or name another file") from None
    with open(descriptor, "w") as file:
        file.write(f"{key}\n")
    print_result({"key_file": str(path)}, f"Wrote a key to {printable(str(path))}.", as_json)


def _allow_many_connections() -> None:
    """Each client takes a few descriptors, and the usual soft limit is only 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
