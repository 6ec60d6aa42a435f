"""The listening socket of a command that has `--listen`."""

import socket

from crossdock._runtime.address import split_address


def listen_on(address: str, default_port: int) -> socket.socket:
    host, port = split_address(address, default_port)
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
