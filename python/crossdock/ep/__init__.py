"""Expert-parallel dispatch and combine, on the CPU or the GPU, over any transport. It needs torch."""

from crossdock._runtime.extras import needs_extra

with needs_extra(__name__, "torch"):
    import torch  # noqa: F401

from crossdock.ep._group import ExpertGroup, Pending, Routed

__all__ = ["ExpertGroup", "Pending", "Routed"]
