"""Trains a small model with DistributedDataParallel: torchrun --nproc-per-node=2 examples/data_parallel.py"""

import os

import crossdock.distributed  # noqa: F401
import torch
import torch.distributed as dist


def main() -> None:
    dist.init_process_group("crossdock")
    rank, size = dist.get_rank(), dist.get_world_size()
    gpus = torch.cuda.device_count()
    device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu"

    torch.manual_seed(rank)  # Each rank trains on different data.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1, device=device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(50):
        x = torch.randn(32, 16, device=device)
        loss = torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    weights = [torch.empty(1, 16, device=device) for _ in range(size)]
    dist.all_gather(weights, model.module.weight)
    assert all(torch.equal(other, weights[rank]) for other in weights)
    if rank == 0:
        print(f"{size} ranks hold the same weights, with a loss of {loss.item():.2g}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
