"""A directory of workers: they register by name and role, and are found and watched. It needs pyzmq."""

from crossdock._runtime.extras import needs_extra

with needs_extra(__name__, "directory"):
    import zmq  # noqa: F401

from crossdock.directory._client import Client
from crossdock.directory._key_file import make_own_key, new_key, read_key
from crossdock.directory._messages import DEFAULT_PORT, Entry
from crossdock.directory._server import Server
from crossdock.directory._watch import Change, Watch

__all__ = [
    "DEFAULT_PORT",
    "Change",
    "Client",
    "Entry",
    "Server",
    "Watch",
    "make_own_key",
    "new_key",
    "read_key",
]
