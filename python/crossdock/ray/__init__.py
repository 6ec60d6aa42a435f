"""Importing this registers the tensor transport "crossdock" with Ray. It needs Ray and torch."""

try:
    import ray.experimental
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "the Ray transport needs Ray and torch: pip install 'crossdock[ray]'", name=error.name
    ) from error

from crossdock.ray._process import endpoint, set_device
from crossdock.ray._transport import NAME, Transport

__all__ = ["NAME", "endpoint", "set_device"]

# Ray tells only the actors that this process makes. Any other reader gets here by unpickling a reference.
ray.experimental.register_tensor_transport(NAME, ["cpu", "cuda"], Transport, torch.Tensor)
