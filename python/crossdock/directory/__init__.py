"""A directory in which workers register by name and role, and find and watch each other. It needs pyzmq.

docs/directory.md is the user's guide, and docs/internals/directory.md explains the modules and messages.
"""

from crossdock._runtime.extras import needs_extra

with needs_extra(__name__, "directory"):
    import zmq  # noqa: F401

from crossdock.directory._client import Client
from crossdock.directory._key_file import make_default_key_file, new_key, read_key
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
    "make_default_key_file",
    "new_key",
    "read_key",
]
