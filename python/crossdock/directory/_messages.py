"""What the server and its clients agree on. docs/directory.md describes the messages."""

from dataclasses import dataclass, field

from crossdock._messages import Fields
from crossdock._runtime import arguments

DEFAULT_PORT = 18521

MAX_NAME = arguments.MAX_NAME_BYTES
MAX_MANIFEST = 64 << 10
MAX_ENTRIES = 8192
MAX_REQUEST = 128 << 10
MAX_REPLY = 1 << 20
OWNER_BYTES = 16

MIN_TIMEOUT = 0.1
MAX_TIMEOUT = 3600.0
BEATS_PER_TIMEOUT = 4

REQUEST_HEADER = "version", "id", "op"
REQUEST_FIELDS = {
    "register": ("owner", "number", "name", "role", "manifest"),
    "heartbeat": ("owner", "numbers"),
    "unregister": ("owner", "numbers"),
    "list": ("role", "name", "run", "newest", "count"),
}
REPLY_HEADER = "version", "id", "status", "run", "uptime", "timeout"
REPLY_FIELDS = {
    "register": ("taken", "heard"),
    "heartbeat": ("unknown",),
    "unregister": (),
    "list": ("present", "entries"),
}


@dataclass(frozen=True)
class Entry:
    """A registered worker. The manifest holds a secret, so it is left out of the repr."""

    name: str
    role: str
    manifest: bytes = field(repr=False)


def check_name(what: str, value: str) -> str:
    """None may be empty, since that stands for any in a listing."""
    return arguments.check_name(f"the {what}", value, least=1)


def read_entry(fields: Fields) -> Entry:
    return Entry(
        check_name("name", fields.text("name", MAX_NAME)),
        check_name("role", fields.text("role", MAX_NAME)),
        fields.binary("manifest", MAX_MANIFEST),
    )
