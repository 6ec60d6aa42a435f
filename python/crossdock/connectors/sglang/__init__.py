"""The handler "crossdock" for SGLang's `/plugin_weight_update`. docs/sglang.md is the user's guide.

SGLang imports this package in each of its processes, whether or not the handler is used, so this file imports
nothing heavy.
"""

from typing import Any

__all__ = ["register"]


def register() -> None:
    """SGLang calls this through an entry point. Only its platform has handlers, so this hooks that."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.platforms.interface.SRTPlatform.get_weight_update_handlers"
    HookRegistry.register(target, _add_handler, HookType.AFTER)


def _add_handler(handlers: dict[str, Any], platform: Any) -> dict[str, Any]:
    from crossdock.connectors.sglang._weights import update_weights

    return handlers | {"crossdock": update_weights}
