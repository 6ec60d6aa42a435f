"""HOST[:PORT], as the commands and the directory take it."""

import re

_FORM = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII)


def split_address(text: str, default_port: int) -> tuple[str, int]:
    parts = _FORM.fullmatch(text)
    if not parts or (port := int(parts["port"] or default_port)) > 65535:
        raise ValueError(f"expected HOST or HOST:PORT, with an IPv6 host in brackets, not {text!r}")
    return parts["ipv6"] or parts["host"], port
