"""Expert-parallel dispatch and combine, on the CPU or the GPU, over any transport. It needs torch."""

from crossdock._runtime.extras import needs_extra

with needs_extra(__name__, "torch"):
    import torch  # noqa: F401

from crossdock.ep._group import ExpertGroup
from crossdock.ep._operators import OPERATORS
from crossdock.ep._placement import Placement
from crossdock.ep._routed import Pending, Routed

__all__ = ["OPERATORS", "ExpertGroup", "Pending", "Placement", "Routed"]
