"""What this package does to torch tensors and numpy arrays alike. It never imports torch."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from crossdock._native import Endpoint
from crossdock._runtime.tensors import is_torch_tensor

Array: TypeAlias = Any  # A torch tensor or a numpy array.
Integers: TypeAlias = NDArray[np.int64]

# Each shard of a `Memory` starts at a multiple of this many bytes.
ALIGNMENT = 64


def library_of(array: Array) -> Any:
    return sys.modules["torch"] if is_torch_tensor(array) else np


def as_bits(array: Array) -> Array:
    """Views the elements as integers, which compare and copy exactly, NaNs included."""
    return array.view(getattr(library_of(array), f"int{8 * array.itemsize}"))


def to_numpy(array: Array) -> Any:
    return array.cpu().numpy() if is_torch_tensor(array) else array


def from_numpy(values: Any, like: Array) -> Array:
    """Gives `values` the library and the device of `like`."""
    return library_of(like).from_numpy(values).to(like.device) if is_torch_tensor(like) else values


def copy(source: Array, target: Array) -> None:
    """Copies between arrays of one library and shape, and rounds if their dtypes differ."""
    if source.dtype == target.dtype:
        source, target = as_bits(source), as_bits(target)
    target.copy_(source) if is_torch_tensor(target) else np.copyto(target, source)


@contextlib.contextmanager
def finished_on(devices: Iterable[str], *, own_streams: bool = False) -> Iterator[None]:
    """Runs the block outside autograd, and then waits for the work that it has queued on `devices`.

    The work goes on the current streams. A fetch's thread uses `own_streams`, to run beside the caller.
    """
    torch: Any = sys.modules.get("torch")
    with contextlib.ExitStack() as stack:
        if torch:
            # Only this mode may write both to parameters and to tensors that were made in it.
            stack.enter_context(torch.inference_mode())
        for device in devices:
            if device.startswith("cuda"):
                if own_streams:
                    # A new thread is on GPU 0, and leaving the stream would otherwise make a context there.
                    torch.cuda.set_device(device)
                    stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
                stack.callback(torch.cuda.current_stream(device).synchronize)
        yield


class Memory:
    """A registered buffer for copies of shards. Peers on this host can map it."""

    def __init__(self, endpoint: Endpoint, nbytes: int, device: str) -> None:
        nbytes = max(nbytes, ALIGNMENT)
        self._bytes: Array
        if device.startswith("cuda"):
            torch: Any = sys.modules["torch"]
            # Peers can read the gaps between shards, so those must not hold an earlier tensor's values.
            self._bytes = torch.zeros(nbytes, dtype=torch.uint8, device=device)
            self.region = endpoint.register(self._bytes)
        else:
            self.region = endpoint.allocate(nbytes, device)
            self._bytes = np.asarray(self.region)

    def view(self, start: int, nbytes: int, dtype: Any, shape: tuple[int, ...]) -> Array:
        """The result is a torch tensor if `dtype` is torch's, and otherwise a numpy array."""
        part = self._bytes[start : start + nbytes]
        if isinstance(part, np.ndarray) and not isinstance(dtype, np.dtype):
            part = sys.modules["torch"].from_numpy(part)
        return part.view(dtype).reshape(shape)
