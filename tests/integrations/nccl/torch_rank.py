"""One rank of torch's own NCCL backend, with the plugin under it. It runs in a helper process."""

import datetime
import os

import torch
import torch.distributed as dist
from crossdock import _native


class TorchRank:
    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    def join(self, store):
        # torch's own timeout is longer than the test's, so an error can come only from the plugin.
        timeout = datetime.timedelta(minutes=30)
        dist.init_process_group("nccl", f"file://{store}", timeout, self.size, self.rank)

    def leave(self):
        dist.destroy_process_group()

    def _values_of(self, rank, count):
        """Integers, so that a sum is the same in any order."""
        generator = torch.Generator().manual_seed(1000 * count + rank)
        return torch.randint(-(2**20), 2**20, (self.size, count), generator=generator, dtype=torch.int32)

    def wrong_collectives(self, count):
        """Returns the names of the calls whose results differ from plain sums and copies on the CPU."""
        values = torch.stack([self._values_of(rank, count) for rank in range(self.size)])
        total = values.sum(0, dtype=torch.int32)
        before, after = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        results = {}

        def own():
            return values[self.rank].cuda()

        dist.all_reduce(tensor := own())
        results["all_reduce"] = tensor, total
        dist.broadcast(tensor := own(), 1)
        results["broadcast"] = tensor, values[1]
        dist.reduce(tensor := own(), 0)
        if self.rank == 0:
            results["reduce"] = tensor, total
        dist.all_gather_into_tensor(tensor := own().new_zeros(self.size * self.size, count), own())
        results["all_gather"] = tensor, values.flatten(0, 1)
        dist.reduce_scatter_tensor(tensor := own().new_zeros(1, count), own())
        results["reduce_scatter"] = tensor[0], total[self.rank]
        dist.all_to_all_single(tensor := torch.zeros_like(own()), own())
        results["all_to_all"] = tensor, values[:, self.rank]
        sent, tensor = own(), torch.zeros_like(own())
        pair = [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, tensor, before)]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
        results["send"] = tensor, values[before]
        dist.barrier()
        return [name for name, (got, expected) in results.items() if not torch.equal(got.cpu(), expected)]

    def all_reduce(self, nbytes):
        dist.all_reduce(torch.zeros(nbytes, dtype=torch.uint8, device="cuda"), async_op=True).wait()
        torch.cuda.synchronize()

    def error_of_all_reduce(self, nbytes):
        try:
            self.all_reduce(nbytes)
        except RuntimeError as error:
            return str(error)
        return None

    def bytes_read(self):
        (stats,) = (stats for stats in _native.all_stats() if stats["name"] == f"nccl-{os.getpid()}")
        return stats["transports"]["tcp"]["bytes_read"]
