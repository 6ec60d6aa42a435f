"""The toy engine with its cache on a GPU, in each kind of memory that vLLM gives a connector."""

import ctypes
import dataclasses
from ctypes import byref, c_int, c_size_t, c_uint64
from types import SimpleNamespace

import numpy as np
import torch

from connectors.toy_engine import ToyEngine

# The kinds of virtual memory, each with the types of handle by which CUDA may export it.
VIRTUAL = {"virtual, with descriptors": 1, "virtual, with no handle": 0}
CACHE_BYTES = 4 << 20
KERNEL_CYCLES = 4_000_000  # About 2 ms. A layer that left before its kernel had ended would be wrong.


class VirtualMemory:
    """As under vLLM's sleep mode, the addresses stay while the physical memory comes and goes."""

    def __init__(self, handle_types):
        self._driver, self._handle_types, self._size = ctypes.CDLL("libcuda.so.1"), handle_types, CACHE_BYTES
        self._address, none = c_uint64(), c_uint64(0)
        self._call("cuMemAddressReserve", byref(self._address), c_size_t(self._size), none, none, none)
        self.map()
        described = {"shape": (self._size // 4,), "typestr": "<f4", "data": (self._address.value, False)}
        self.tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described | {"version": 2}))

    def map(self):
        # These are a CUmemAllocationProp and a CUmemAccessDesc, for memory that GPU 0 reads and writes.
        properties, access = (c_int * 8)(1, self._handle_types, 1, 0), (c_int * 3)(1, 0, 3)
        handle, size, none = c_uint64(), c_size_t(self._size), c_uint64(0)
        self._call("cuMemCreate", byref(handle), size, properties, none)
        self._call("cuMemMap", self._address, size, none, handle, none)
        self._call("cuMemRelease", handle)
        self._call("cuMemSetAccess", self._address, size, access, c_size_t(1))

    def unmap(self):
        self._call("cuMemUnmap", self._address, c_size_t(self._size))

    def _call(self, name, *arguments):
        status = getattr(self._driver, name)(*arguments)
        assert status == 0, f"{name} has failed with error {status}"


class GpuEngine(ToyEngine):
    """All layers of all ranks are views of one allocation. The model runs on a stream of its own."""

    def __init__(self, setup, kind):
        self._stream = torch.cuda.Stream()
        self._virtual = VirtualMemory(VIRTUAL[kind]) if kind in VIRTUAL else None
        self._memory = self._virtual.tensor if self._virtual else torch.empty(CACHE_BYTES // 4, device="cuda")
        self._unused = self._memory.fill_(-1)
        torch.cuda.synchronize()
        super().__init__(setup)

    def make_layer(self, layer, rank):
        made, tensors = super().make_layer(layer, rank), []
        for array in made.tensors:
            tensors.append(self._unused[: array.size].view(array.shape))
            self._unused = self._unused[array.size :]
        return dataclasses.replace(made, tensors=tuple(tensors))

    def step(self):
        with torch.cuda.stream(self._stream):
            super().step()

    def compute(self, worker, layer, scheduled):
        """Computes on the host, and queues kernels that store the new values late."""
        if not scheduled:
            return
        on_gpu = worker.layers[layer]
        before = [tensor.cpu().numpy() for tensor in on_gpu.tensors]
        after = [array.copy() for array in before]
        on_host = {layer: dataclasses.replace(on_gpu, tensors=after)}
        super().compute(SimpleNamespace(tp_rank=worker.tp_rank, layers=on_host), layer, scheduled)
        stores = []
        for old, new in zip(before, after, strict=True):
            changed = np.flatnonzero(old != new)  # A load may be filling other blocks meanwhile.
            stores.append([torch.from_numpy(array).cuda() for array in (changed, new.ravel()[changed])])
        torch.cuda._sleep(KERNEL_CYCLES)
        for tensor, (places, values) in zip(on_gpu.tensors, stores, strict=True):
            tensor.view(-1).index_copy_(0, places, values)

    def spoil_unused_blocks(self):
        """Like vLLM's clearing of new blocks, this is queued work that a later load must follow."""
        blocks = [torch.tensor(manager.unused(), device="cuda") for manager in self.managers]
        torch.cuda._sleep(KERNEL_CYCLES)
        for worker in self.workers:
            for number, layer in worker.layers.items():
                for tensor in layer.tensors:
                    tensor.view(self.setup.blocks, -1).index_fill_(0, blocks[self.group_of[number]], -1)

    def sleep(self):
        super().sleep()
        torch.cuda.synchronize()
        if self._virtual:
            self._virtual.unmap()

    def wake(self):
        if self._virtual:
            self._virtual.map()
        self._memory.fill_(-1)
        torch.cuda.synchronize()
        super().wake()

    def close(self):
        super().close()
        torch.cuda.synchronize()
        if self._virtual:
            self._virtual.unmap()

    def transports(self):
        """Those by which this engine's ranks have moved more than heartbeats."""
        listed = (worker.rank._endpoint.stats()["transports"].items() for worker in self.workers)
        moved = ((name, each["bytes_written"] + each["bytes_read"]) for one in listed for name, each in one)
        return sorted({name for name, nbytes in moved if nbytes > 4096})

    def mappings(self):
        return sum(worker.rank._endpoint.stats()["mappings"] for worker in self.workers)
