"""Expert-parallel dispatch and combine, on the CPU or the GPU, over any transport. It needs torch."""

from crossdock.ep._group import ExpertGroup, Pending, Routed

__all__ = ["ExpertGroup", "Pending", "Routed"]
