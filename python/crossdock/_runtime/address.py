"""Parsing the HOST[:PORT] that the commands and the directory accept."""

import ipaddress
import re
import socket

from crossdock._runtime.text import unquoted

_FORM = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII)


def _is_irregular_ipv4(host: str) -> bool:
    """Whether the resolver would misread the host: it reads 7000 as 0.0.27.88, and 010.0.0.1 as 8.0.0.1."""
    try:
        return str(ipaddress.IPv4Address(socket.inet_aton(host))) != host
    except OSError:
        return False


def split_address(text: str, default_port: int) -> tuple[str, int]:
    if not isinstance(text, str):
        raise TypeError(f"an address must be text, as in 'HOST:PORT', not {type(text).__name__}")
    parts = _FORM.fullmatch(unquoted(text))
    if (
        not parts
        or _is_irregular_ipv4(parts["host"] or "")
        or (port := int(parts["port"] or default_port)) > 65535
    ):
        raise ValueError(f"expected HOST or HOST:PORT, with an IPv6 host in brackets, not {text!r}")
    return parts["ipv6"] or parts["host"], port


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
