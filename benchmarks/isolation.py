"""A network namespace with only loopback. The other engines choose interfaces, so they run in one."""

import ctypes
import fcntl
import os
import socket
import struct

CLONE_NEWNET = 0x40000000
CLONE_NEWUSER = 0x10000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def isolate() -> None:
    """Moves this process into a new namespace. Call it before any thread starts.

    Raises OSError where namespaces are forbidden.
    """
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return
    flags = CLONE_NEWNET if os.geteuid() == 0 else CLONE_NEWNET | CLONE_NEWUSER
    if ctypes.CDLL(None, use_errno=True).unshare(flags) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
