"""The trainer's side: a snapshot of a rank's shards for each version."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from crossdock._native import Endpoint
from crossdock._runtime.arguments import as_index
from crossdock._runtime.fork import ForkGuard
from crossdock._runtime.messages import MAX_INTEGER
from crossdock.weights._arrays import Memory, copy, finished_on
from crossdock.weights._delta import make_delta
from crossdock.weights._exports import Exports
from crossdock.weights._inventory import Inventory, is_floating
from crossdock.weights._offer import SOURCE, Delta, encode_offer


class _Snapshot(NamedTuple):
    version: int
    memory: Memory
    tickets: list[bytes]


class Source:
    """Offers one rank's weights. Any thread may use it.

    `tensors` maps each name to a tensor, a DTensor, a `Shard` or a list of shards. Floating-point tensors are
    offered as `dtype`. Snapshots are kept on `device`, which by default is that of the tensors.
    """

    def __init__(
        self, endpoint: Endpoint, tensors: Mapping[str, Any], *, dtype: Any = None, device: Any = None
    ) -> None:
        self._inventory = Inventory(tensors, None if dtype is None else _checked_dtype(dtype))
        for slot in self._inventory.slots:
            if slot.fp8:
                raise TypeError(f"{slot.name!r} is an Fp8Shard, which only a sink takes")
        self._endpoint = endpoint
        self._device = self._inventory.device_for_copies(device)
        self._contents = self._inventory.contents(with_tied=True)
        self._exports = Exports(endpoint)
        self._snapshots: dict[int, _Snapshot] = {}
        # The newest snapshot is the base of the next delta, even if it has been retired.
        self._newest: _Snapshot | None = None
        self._spare: Memory | None = None
        self._closed = False
        self._lock, self._fork_guard = threading.Lock(), ForkGuard()

    @property
    def versions(self) -> list[int]:
        """The versions that have been published and not retired."""
        return sorted(self._snapshots)

    def publish(self, version: int, *, delta: bool = False) -> bytes:
        """Copies the tensors, and returns the offer of that copy. The tensors may change once it returns.

        With `delta`, it also offers the changes since the version that it published last.
        """
        version = as_version(version)
        self._fork_guard.check("source")
        with self._lock:
            if self._closed:
                raise ValueError("this source is closed")
            if self._newest and version <= self._newest.version:
                raise ValueError(f"versions must rise, but {version} follows {self._newest.version}")
            inventory, base = self._inventory, self._newest if delta else None
            with finished_on({self._device, *inventory.devices}):
                tensors = inventory.current()
                memory = self._take_memory(base)
                for slot, (tensor, _) in zip(inventory.slots, tensors, strict=True):
                    copy(tensor, slot.view_in(memory, slot.start))
                changes = base and make_delta(self._endpoint, inventory, base.memory, memory)
            self._snapshots[version] = self._newest = snapshot = _Snapshot(version, memory, [])
            for region in (memory.region, changes) if changes else (memory.region,):
                snapshot.tickets.append(self._exports.export(region))
            offered = Delta(base.version, snapshot.tickets[1]) if base else None
            return encode_offer(version, SOURCE, snapshot.tickets[0], self._contents, offered)

    def retire(self, version: int) -> None:
        """Ends a version's offer, if there is one. The next snapshot reuses its memory."""
        version = as_index(version, "the version")
        self._fork_guard.check("source")
        with self._lock:
            if snapshot := self._snapshots.get(version):
                fenced = self._endpoint.closed or self._exports.revoke(snapshot.tickets)
                del self._snapshots[version]
                if fenced:
                    self._spare = snapshot.memory

    def close(self) -> None:
        """Retires every version, and frees the snapshots. Does nothing in a forked child."""
        if self._fork_guard.in_child:
            return
        with self._lock:
            self._closed = True
            self._exports.close([ticket for each in self._snapshots.values() for ticket in each.tickets])
            self._snapshots, self._newest, self._spare = {}, None, None

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take_memory(self, base: _Snapshot | None) -> Memory:
        if self._spare is None or (base and base.memory is self._spare):
            return Memory(self._endpoint, self._inventory.nbytes, self._device)
        memory, self._spare = self._spare, None
        return memory


def _checked_dtype(dtype: Any) -> Any:
    """A name stays a name, since it stands for the dtype of each tensor's own library."""
    if isinstance(dtype, str) and dtype in ("bfloat16", "float16", "float32", "float64"):
        return dtype
    dtype = dtype if type(dtype).__module__ == "torch" else np.dtype(dtype)
    if not is_floating(dtype) or dtype.itemsize == 1:
        raise ValueError(f"the dtype must be a floating-point type of 16 bits or more, not {dtype}")
    return dtype


def as_version(version: Any) -> int:
    if not 0 <= (number := as_index(version, "the version")) <= MAX_INTEGER:
        raise ValueError(f"the version must be 0 to 2**62, not {number}")
    return number
