"""The Ray tensor transport "crossdock". Importing this package registers the transport. See docs/ray.md."""

from crossdock._runtime.extras import needs_extra

with needs_extra(__name__, "ray"):
    import ray.experimental
    import torch

from crossdock.ray._process import endpoint, set_device
from crossdock.ray._transport import NAME, Transport

__all__ = ["endpoint", "set_device"]

# Ray passes the registration on only to the actors that this process creates. Any other reader imports this
# package when it unpickles an object's metadata.
ray.experimental.register_tensor_transport(NAME, ["cpu", "cuda"], Transport, torch.Tensor)
