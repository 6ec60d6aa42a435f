"""Addresses, and the rule that manifests leave the host only under a key."""

import ipaddress
import re
import socket
from dataclasses import dataclass

_FORM = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII)


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int) -> "Address":
        parts = _FORM.fullmatch(text)
        if not parts or (port := int(parts["port"] or default_port)) > 65535:
            raise ValueError(f"expected HOST or HOST:PORT, with an IPv6 host in brackets, not {text!r}")
        return cls(parts["ipv6"] or parts["host"], port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def resolve(self, keyed: bool) -> "Address":
        """Gives the host as a number. Both sides prefer IPv4, so they agree on a name that has both kinds."""
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except OSError as error:
            raise OSError(f"cannot resolve {self.host!r}: {error.strerror}") from None
        host = str(min(found, key=lambda one: one[0] != socket.AF_INET)[4][0])
        if not keyed and not ipaddress.ip_address(host).is_loopback:
            raise ValueError(
                f"{self.host} is not a loopback address, so the directory needs a key. "
                "Make one with `crossdock directory --new-key FILE`, and give it to both sides"
            )
        return Address(host, self.port)
