"""What dispatch and combine must give, bit for bit, computed on the CPU from all ranks' inputs."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor

    def to(self, device):
        return self.x.to(device), self.topk_idx.to(device), self.topk_weights.to(device)


def make_batches(spec, seed, counts=None, routing="random"):
    """Returns one batch for each rank.

    `routing` is "random", "skewed", "repeats", "all zero", "one expert" or "all ones".
    """
    random = torch.Generator().manual_seed(seed)
    counts = counts or torch.randint(spec.max_tokens + 1, (spec.ranks,), generator=random).tolist()
    batches = []
    for count in counts:
        scores = torch.rand(count, max(spec.experts, spec.top_k), generator=random)
        if routing == "skewed":
            scores *= 0.7 ** torch.arange(scores.shape[1])
        experts = scores.topk(spec.top_k).indices
        experts[(experts >= spec.experts) | (torch.rand(experts.shape, generator=random) < 0.15)] = -1
        if routing == "repeats":
            experts = torch.randint(-1, spec.experts, experts.shape, generator=random)
        if routing == "all zero":
            experts[:] = 0
        if routing == "one expert":
            experts[:] = -1
            experts[:, -1] = spec.experts - 1
        # The smallest magnitudes are subnormal in fp16.
        x = torch.randn(count, spec.hidden, generator=random) * 4.0 ** torch.randint(
            -9, 4, (count, 1), generator=random
        )
        x = x.to(spec.dtype)
        if routing == "all ones":
            x.view(torch.uint8).fill_(0xFF)
        batches.append(Batch(x, experts, torch.rand(experts.shape, generator=random)))
    return batches


def quantize(x):
    hidden = x.shape[1]
    groups = torch.nn.functional.pad(x.float(), (0, -hidden % 128)).unflatten(1, (-1, 128))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-4)
    values = (groups * (torch.tensor(448.0) / largest)).clamp(-448, 448).flatten(1)[:, :hidden]
    return values.to(torch.float8_e4m3fn), (largest / torch.full_like(largest, 448))[..., 0]


def dequantize(values, scales, dtype):
    return (values.float() * scales.repeat_interleave(128, 1)[:, : values.shape[1]]).to(dtype)


def run_expert(rows, ids):
    """`ids` has an expert for each row. An expert is one product, which every device rounds alike."""
    return rows * ((ids[:, None] % 13 - 5.5) / 4).to(rows.dtype)


def received_tokens(spec, batches, rank):
    """The tokens that each local expert gets, or without `expand` each source sends, by global index."""
    local = spec.experts // spec.ranks
    experts = torch.cat([batch.topk_idx for batch in batches])
    if spec.expand:
        return [(experts == rank * local + index).any(1).nonzero()[:, 0] for index in range(local)]
    sources = torch.cat([torch.full((len(batch.x),), source) for source, batch in enumerate(batches)])
    here = (experts.div(local, rounding_mode="floor") == rank).any(1)
    return [(here & (sources == source)).nonzero()[:, 0] for source in range(spec.ranks)]


def rank_sum(spec, x, topk_idx, topk_weights, rank):
    total = torch.zeros(x.shape, device=x.device)
    for ids, weights in zip(topk_idx.T, topk_weights.T, strict=True):
        here = ids.div(spec.experts // spec.ranks, rounding_mode="floor") == rank
        total += (weights[:, None] * run_expert(x, ids).float()).where(here[:, None], 0)
    return total.to(spec.dtype)


def combined(spec, batch, nodes, absent=()):
    x = dequantize(*quantize(batch.x), spec.dtype) if spec.fp8 else batch.x
    total = torch.zeros(x.shape)
    for node in sorted(set(nodes)):
        within = torch.zeros(x.shape)
        for rank in range(spec.ranks):
            if nodes[rank] == node and rank not in absent:
                within += rank_sum(spec, x, batch.topk_idx, batch.topk_weights, rank)
        total += within.to(spec.dtype)
    return total.to(spec.dtype)
