"""How a decoder gets a prefiller's manifests: from the prefiller's own directory, which needs the key."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack

import crossdock
from crossdock import directory
from crossdock.connectors.vllm._params import Prefiller, new_token

# The directory and its only writer are in one process, so an entry has no reason to expire.
_ENTRY_SECONDS = 3600


def load_key(key_file: str | None) -> str:
    path = directory.make_default_key_file() if key_file is None else key_file
    return directory.read_key(path)


class Publisher:
    """Serves the manifests of one engine's ranks, on a free port of the interface that endpoints use."""

    def __init__(self, key: str, manifests: Sequence[bytes]) -> None:
        with crossdock.Endpoint(transports=["tcp"]) as endpoint:
            host = endpoint.address.partition(",")[0].rpartition(":")[0]
        with ExitStack() as resources:
            server = resources.enter_context(directory.Server(host, key=key, timeout=_ENTRY_SECONDS))
            self._client = resources.enter_context(directory.Client(server.address, key=key, timeout=60))
            self.prefiller = Prefiller(server.address, new_token(), len(manifests))
            for rank, manifest in enumerate(manifests):
                self._client.register(str(rank), role=self.prefiller.instance, manifest=manifest)
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()


def fetch_manifests(prefiller: Prefiller, key: str, timeout: float) -> Future[list[bytes]]:
    """Each fetch has its own thread, so that a frozen prefiller delays no other."""
    future: Future[list[bytes]] = Future()

    def fetch() -> None:
        try:
            with directory.Client(prefiller.directory, key=key, timeout=timeout) as client:
                entries = client.find(role=prefiller.instance, count=prefiller.ranks, timeout=timeout)
                future.set_result([entry.manifest for entry in entries])
        except Exception as error:
            if not future.done():
                future.set_exception(error)

    try:
        threading.Thread(target=fetch, name="crossdock-vllm-fetch", daemon=True).start()
    except RuntimeError as error:
        future.set_exception(error)
    return future
