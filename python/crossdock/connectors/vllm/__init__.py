"""`CrossdockConnector`, which hands KV caches from one vLLM server to another, and a proxy for it.

docs/vllm.md is the user's guide, and docs/internals/vllm.md explains the modules. The weight-transfer engine
is here too. vLLM imports this package in each of its processes, whether or not either is used, so
this file imports nothing heavy.
"""

from typing import TYPE_CHECKING

from crossdock._runtime.extras import needs_extra

if TYPE_CHECKING:
    from crossdock.connectors.vllm._proxy import Proxy

__all__ = ["make_proxy", "register"]

_NAME = "CrossdockConnector"


def register() -> None:
    """Names the connector and the weight-transfer engine to vLLM, which calls this through an entry point."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory as Engines

    if _NAME not in KVConnectorFactory._registry:  # vLLM refuses a name that it has already.
        KVConnectorFactory.register_connector(_NAME, f"{__name__}._connector", _NAME)
    if "crossdock" not in Engines._registry:
        Engines.register_engine("crossdock", f"{__name__}._weights", "CrossdockWeightTransferEngine")


def make_proxy(prefillers: list[str], decoders: list[str]) -> "Proxy":
    """Returns the proxy for the vLLM servers at these URLs."""
    with needs_extra("the proxy", "vllm"):
        from crossdock.connectors.vllm._proxy import Proxy

    return Proxy(prefillers, decoders)
