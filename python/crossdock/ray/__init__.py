"""Importing this registers the tensor transport "crossdock" with Ray. It needs Ray and torch."""

from crossdock._runtime.extras import needs_extra

with needs_extra(__name__, "ray"):
    import ray.experimental
    import torch

from crossdock.ray._process import endpoint, set_device
from crossdock.ray._transport import NAME, Transport

__all__ = ["endpoint", "set_device"]

# Ray tells only the actors that this process makes. Any other reader gets here by unpickling a reference.
ray.experimental.register_tensor_transport(NAME, ["cpu", "cuda"], Transport, torch.Tensor)
