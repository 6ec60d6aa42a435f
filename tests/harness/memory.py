"""Buffers of every kind of memory, between guard bytes that catch stray writes.

Only the GPU kinds import torch, so that the other helpers start quickly.
"""

import mmap
from dataclasses import dataclass
from enum import Enum

import numpy as np

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

GUARD_BYTES = 4096
GUARD = 0xA5


class Memory(Enum):
    HOST = "ordinary memory, registered"
    SHARED = "allocate()"
    PINNED = "allocate(device='pinned')"
    TORCH_CUDA = "torch's default CUDA allocator, registered"
    TORCH_EXPANDABLE = "torch's expandable segments, registered"
    ALLOCATED_CUDA = "allocate(device='cuda')"

    @property
    def on_device(self):
        return self in (Memory.TORCH_CUDA, Memory.TORCH_EXPANDABLE, Memory.ALLOCATED_CUDA)

    @property
    def needs_gpu(self):
        return self.on_device or self is Memory.PINNED

    @property
    def allocated_on(self):
        """The `device` to give to `allocate`, or None for memory that the user brings."""
        return {Memory.SHARED: "cpu", Memory.PINNED: "pinned", Memory.ALLOCATED_CUDA: "cuda:0"}.get(self)


@dataclass(frozen=True)
class RandomBytes:
    """Bytes that any process can make again from the seed. A shorter run is a prefix of a longer one."""

    seed: int

    def take(self, nbytes):
        return np.random.SFC64(self.seed).random_raw(-(-nbytes // 8)).view(np.uint8)[:nbytes]


def as_array(contents, nbytes):
    """Here and throughout the harness, `contents` is a byte to repeat, a RandomBytes or an array."""
    if isinstance(contents, RandomBytes):
        return contents.take(nbytes)
    return np.broadcast_to(np.asarray(contents, np.uint8), nbytes)


def difference(actual, contents):
    """Describes how an array of bytes differs from `contents`. Returns an empty string if they are equal."""
    expected = as_array(contents, len(actual))
    wrong = actual != expected
    if not wrong.any():
        return ""
    first = int(wrong.argmax())
    return (
        f"{np.count_nonzero(wrong)} of {len(actual)} bytes differ: "
        f"byte {first} is {actual[first]:#04x}, not {expected[first]:#04x}"
    )


def bare_tensor(memory, nbytes):
    """Returns zeroed, unregistered memory. Host pages cost nothing until they are touched."""
    if not memory.on_device:
        return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)
    import torch

    tensor = torch.zeros(nbytes, dtype=torch.uint8, device="cuda")
    torch.cuda.current_stream().synchronize()
    return tensor


def store(tensor, contents):
    if isinstance(tensor, np.ndarray):
        tensor[:] = as_array(contents, len(tensor))
        return
    import torch

    if isinstance(contents, int):
        tensor.fill_(contents)
    else:
        tensor.copy_(torch.from_numpy(np.array(as_array(contents, len(tensor)))))
    torch.cuda.current_stream().synchronize()


def load(tensor):
    if not isinstance(tensor, np.ndarray):
        return tensor.cpu().numpy().copy()  # A helper returns an array by value only if it is no view.
    # Read from the back. A transfer that was wrongly still running could stay ahead of a forward reader.
    copy = np.empty_like(tensor)
    for start in reversed(range(0, len(tensor), 64 * KIB)):
        copy[start : start + 64 * KIB] = tensor[start : start + 64 * KIB]
    return copy


def address_of(tensor):
    return tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr()


class Buffer:
    """Memory between two guards. Pass `span` to the endpoint, and inspect the bytes through `tensor`."""

    def __init__(self, endpoint, memory, nbytes, contents=None):
        total = nbytes + 2 * GUARD_BYTES
        payload = slice(GUARD_BYTES, GUARD_BYTES + nbytes)
        if memory.allocated_on is None:
            whole = bare_tensor(memory, total)
            self.region = self.span = endpoint.register(whole[payload])
        else:
            self.region = endpoint.allocate(total, device=memory.allocated_on)
            self.span = self.region[payload]
            whole = view(self.region)
        self.tensor = whole[payload]
        self._guards = {"before": whole[: payload.start], "after": whole[payload.stop :]}
        for guard in self._guards.values():
            store(guard, GUARD)
        if contents is not None:
            self.fill(contents)

    def fill(self, contents, start=0, stop=None):
        store(self.tensor[start:stop], contents)

    def read(self, start=0, stop=None):
        return load(self.tensor[start:stop])

    def differs_from(self, contents, start=0, stop=None):
        return difference(self.read(start, stop), contents) or self.guard_damage()

    def contains(self, byte):
        return bool((self.read() == byte).any())

    def word(self, index=0):
        return int(self.read(8 * index, 8 * index + 8).view(np.uint64)[0])

    def set_word(self, value, index=0):
        self.fill(np.array([value], np.uint64).view(np.uint8), 8 * index, 8 * index + 8)

    def guard_damage(self):
        for side, guard in self._guards.items():
            if found := difference(load(guard), GUARD):
                return f"in the guard {side} the buffer, {found}"
        return ""


def view(region):
    if not region.device.startswith("cuda"):
        return np.asarray(region)
    import torch

    return torch.from_dlpack(region)
