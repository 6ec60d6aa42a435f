"""Trains a small mixture of experts with FSDP2 and expert parallelism, and compares it with one process.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_experts.py

Each two ranks split the experts between them. With four ranks or more, FSDP2 shards each expert too.
"""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from crossdock.ep import ExpertGroup
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

HIDDEN, EXPERTS, TOP_K, LAYERS, TOKENS, STEPS = 32, 8, 2, 2, 24, 5


class Experts(nn.Module):
    def __init__(self, up: Tensor, down: Tensor) -> None:
        super().__init__()
        self.up, self.down = nn.Parameter(up), nn.Parameter(down)

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        """The rows are ordered by expert. An expert with no rows still gets a gradient, of zero."""
        parts = zip(rows.split_with_sizes(counts), self.up, self.down, strict=True)
        return torch.cat([nn.functional.silu(part @ up) @ down for part, up, down in parts])


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, EXPERTS)
        self.experts = Experts(*torch.randn(2, EXPERTS, HIDDEN, HIDDEN) / HIDDEN**0.5)
        self.group: ExpertGroup | None = None

    def forward(self, x: Tensor) -> Tensor:
        tokens: Tensor = self.norm(x)
        topk_weights, topk_idx = self.router(tokens).softmax(1).topk(TOP_K)
        if self.group is None:  # One process runs every expert on every token, and picks the results.
            results = self.experts(tokens.repeat(EXPERTS, 1), [len(x)] * EXPERTS).view(EXPERTS, len(x), -1)
            chosen: Tensor = results[topk_idx, torch.arange(len(x), device=x.device)[:, None]]
            return x + torch.sum(chosen * topk_weights[..., None], 1)
        routed = self.group.dispatch(tokens, topk_idx, topk_weights)
        return x + self.group.combine(self.experts(routed.tokens, routed.counts.tolist()), routed)


def train(model: nn.Module, batches: Tensor, adjust_gradients: Callable[[], None] = lambda: None) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for x in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x.roll(1, 1).tanh()).backward()  # type: ignore[no-untyped-call]
        adjust_gradients()
        optimizer.step()


def compare_with_one_process(device: torch.device, expert_ranks: int) -> tuple[float, float]:
    """Returns the largest difference of a weight from one process's, and the least that any tensor moved."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    initial = nn.Sequential(*(Layer() for _ in range(LAYERS))).to(device)
    batches = torch.randn(STEPS, ranks, TOKENS, HIDDEN).to(device)
    alone = copy.deepcopy(initial)
    train(alone, batches.flatten(1, 2))

    everyone = init_device_mesh(device.type, (ranks,))
    mesh = init_device_mesh(
        device.type, (ranks // expert_ranks, expert_ranks), mesh_dim_names=("shard", "ep")
    )
    model: Any = copy.deepcopy(initial)
    with ExpertGroup(mesh.get_group("ep"), EXPERTS, HIDDEN, TOP_K, TOKENS, torch.float32, device) as group:
        ours = list(group.local_experts)
        for layer in model:
            layer.group = group
            layer.experts = Experts(layer.experts.up.detach()[ours], layer.experts.down.detach()[ours])
            fully_shard(layer.experts, mesh=mesh["shard"])  # Among the ranks that hold the same experts.
            fully_shard(layer, mesh=everyone)
        fully_shard(model, mesh=everyone)

        def average_over_all_ranks() -> None:
            """An expert's gradient is a sum over its group's ranks, and FSDP2 averages only the groups."""
            for layer in model:
                for parameter in layer.experts.parameters():
                    parameter.grad /= expert_ranks

        train(model, batches[:, rank], average_over_all_ranks)

    differences, movements = [], []
    for name, parameter in model.named_parameters():
        part = ours if ".experts." in name else slice(None)
        trained = parameter.full_tensor().detach()
        differences.append((trained - alone.state_dict()[name][part]).abs().max().item())
        movements.append((trained - initial.state_dict()[name][part]).abs().max().item())
    return max(differences), min(movements)


def main() -> None:
    # NCCL needs a GPU for each rank.
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    difference, movement = compare_with_one_process(device, expert_ranks=2)
    assert difference < 1e-5 < movement
    print(f"rank {dist.get_rank()}: the weights are within {difference:.1g} of one process's")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
