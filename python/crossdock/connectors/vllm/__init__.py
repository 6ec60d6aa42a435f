"""`CrossdockConnector`, which hands KV caches from one vLLM server to another, and a proxy for it.

docs/vllm.md is the user's guide, and docs/internals/vllm.md explains the modules. vLLM imports this package
in each of its processes, whether or not the connector is used, so this file imports nothing heavy.
"""

import socket

from crossdock._runtime.extras import needs_extra

__all__ = ["register", "serve_proxy"]

_NAME = "CrossdockConnector"


def register() -> None:
    """Makes the connector's name known to vLLM, which calls this through an entry point."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if _NAME not in KVConnectorFactory._registry:  # vLLM refuses a name that it has already.
        KVConnectorFactory.register_connector(_NAME, f"{__name__}._connector", _NAME)


def serve_proxy(listener: socket.socket, prefillers: list[str], decoders: list[str]) -> None:
    """Serves the proxy for the vLLM servers at these URLs, until the process gets SIGINT or SIGTERM."""
    with needs_extra("the proxy", "vllm"):
        from crossdock.connectors.vllm._proxy import Proxy

    Proxy(prefillers, decoders).serve(listener)
