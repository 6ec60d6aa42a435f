"""Lets an example run in a network namespace of its own, which has no route out."""

import fcntl
import os
import socket
import struct
import sys
from typing import NoReturn

SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1


def restart_inside(arguments: list[str]) -> NoReturn:
    """Replaces this process with a Python that has these arguments, in a new namespace."""
    as_user = ["--user", "--map-root-user"] if os.geteuid() else []
    os.execvp("unshare", ["unshare", "--net", *as_user, sys.executable, *arguments])


def bring_up_loopback() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this network namespace has more than loopback, so the example will not run in it")
    with socket.socket() as any_socket:
        request = struct.Struct("16sH22x")
        _, flags = request.unpack(fcntl.ioctl(any_socket, SIOCGIFFLAGS, request.pack(b"lo", 0)))
        if not flags & IFF_UP:
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, request.pack(b"lo", flags | IFF_UP))
