"""One mixture-of-experts layer through DeepEP's low-latency calls. Run it under torchrun."""

import os

import torch
import torch.distributed as dist
from crossdock import deep_ep

TOKENS, HIDDEN, TOP_K, LOCAL_EXPERTS = 16, 2048, 2, 4

dist.init_process_group("gloo")
rank, experts = dist.get_rank(), LOCAL_EXPERTS * dist.get_world_size()
if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.set_default_device("cuda")
x = torch.randn(TOKENS, HIDDEN).bfloat16()
topk_weights, topk_idx = torch.rand(TOKENS, experts).topk(TOP_K)

buffer = deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True, explicitly_destroy=True)
rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, topk_idx, TOKENS, experts, use_fp8=False)
gains = 2.0 ** (rank * LOCAL_EXPERTS + torch.arange(LOCAL_EXPERTS))  # Expert e multiplies by 2 ** e.
y, _, _ = buffer.low_latency_combine(rows * gains.bfloat16()[:, None, None], topk_idx, topk_weights, handle)

torch.testing.assert_close(y, (x * (topk_weights * 2.0**topk_idx).sum(1, True)).bfloat16())
print(f"rank {rank}: its experts got {counts.tolist()} tokens, and its own sums are right")
buffer.destroy()
dist.destroy_process_group()
