"""What the server and its clients agree on. docs/directory.md describes the messages."""

from dataclasses import dataclass, field

from crossdock._messages import Fields

VERSION = 1
DEFAULT_PORT = 18521

MAX_NAME = 255
MAX_MANIFEST = 64 << 10
MAX_ENTRIES = 8192
MAX_REQUEST = 128 << 10
MAX_REPLY = 1 << 20
OWNER_BYTES = 16

MIN_TIMEOUT = 0.1
MAX_TIMEOUT = 3600.0
BEATS_PER_TIMEOUT = 4


@dataclass(frozen=True)
class Entry:
    """A registered worker. The manifest holds a secret, so it is left out of the repr."""

    name: str
    role: str
    manifest: bytes = field(repr=False)


def check_name(what: str, value: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"the {what} must be a str, not {type(value).__name__}")
    if not 0 < (size := len(value.encode())) <= MAX_NAME:
        raise ValueError(f"the {what} must be 1 to {MAX_NAME} bytes of UTF-8, not {size:,}")
    return value


def read_entry(fields: Fields) -> Entry:
    return Entry(
        check_name("name", fields.text("name", MAX_NAME)),
        check_name("role", fields.text("role", MAX_NAME)),
        fields.binary("manifest", MAX_MANIFEST),
    )
