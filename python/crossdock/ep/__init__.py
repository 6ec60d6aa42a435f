"""Expert-parallel dispatch and combine, on the CPU or the GPU, over any transport. It needs torch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "crossdock.ep needs torch: pip install 'crossdock[torch]'", name=error.name
    ) from error

from crossdock.ep._group import ExpertGroup, Pending, Routed

__all__ = ["ExpertGroup", "Pending", "Routed"]
