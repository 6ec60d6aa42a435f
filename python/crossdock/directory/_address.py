"""The host and port of a directory server."""

import ipaddress
import socket
from dataclasses import dataclass

from crossdock._runtime.address import join_address, split_address


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int) -> "Address":
        return cls(*split_address(text, default_port))

    def __str__(self) -> str:
        return join_address(self.host, self.port)

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.resolve().host).is_loopback

    def resolve(self) -> "Address":
        """Returns the address with a numeric host.

        The server and its clients all prefer IPv4, so they agree on a name that has both kinds of address.
        """
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except OSError as error:
            raise OSError(f"cannot resolve {self.host!r}: {error.strerror}") from None
        host = str(min(found, key=lambda one: one[0] != socket.AF_INET)[4][0])
        return Address(host, self.port)
