"""A directory of workers: they register by name and role, and are found and watched. It needs pyzmq."""

try:
    import zmq  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "the directory needs pyzmq: pip install 'crossdock[directory]'", name="zmq"
    ) from error

from crossdock.directory._client import Client
from crossdock.directory._keys import new_key
from crossdock.directory._server import Server
from crossdock.directory._watch import Change, Watch
from crossdock.directory._wire import Entry

__all__ = ["Change", "Client", "Entry", "Server", "Watch", "new_key"]
