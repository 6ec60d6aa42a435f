"""Splits the experts of a real model over the ranks, and checks that it generates what the whole model does.

    torchrun --standalone --nproc-per-node 2 examples/split_experts.py

Each rank answers a question of its own. It needs transformers 5, and downloads 2.7 GB unless
given --random-weights.
"""

import os
import sys
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from crossdock.ep import ExpertGroup
from transformers import AutoModelForCausalLM, AutoTokenizer, GraniteMoeConfig

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = ["What is a mixture of experts?", "In one sentence, why is the sky blue on a clear day?"]
NEW_TOKENS = 24


class SplitExperts(torch.nn.Module):
    """Takes the place of one layer's experts, and keeps only this rank's weights."""

    def __init__(self, whole: Any, group: ExpertGroup) -> None:
        super().__init__()
        ours = list(group.local_experts)
        self.group, self.activation = group, whole.act_fn
        self.gate_up, self.down = whole.gate_up_proj[ours], whole.down_proj[ours]

    def forward(self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        routed = self.group.dispatch(x, topk_idx, topk_weights)
        for expert, (start, stop) in enumerate(pairwise(routed.offsets.tolist())):
            rows, results = routed.tokens[start:stop], routed.output[start:stop]
            gate, up = (rows @ self.gate_up[expert].T).chunk(2, dim=1)
            torch.mm(self.activation(gate) * up, self.down[expert].T, out=results)
        return self.group.combine(routed.output, routed)


def load(rank: int) -> tuple[Any, torch.Tensor, Any]:
    """Returns the model, this rank's prompt, and a function that turns tokens into text."""
    if "--random-weights" in sys.argv:
        torch.manual_seed(0)
        config: Any = GraniteMoeConfig(
            vocab_size=500,
            hidden_size=64,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_local_experts=32,
            num_experts_per_tok=8,
            initializer_range=0.3,
        )
        return AutoModelForCausalLM.from_config(config), torch.arange(3, 9 + 5 * rank)[None], str  # type: ignore[no-untyped-call]
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": QUESTIONS[rank % len(QUESTIONS)]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), prompt, tokenizer.decode


@torch.no_grad()
def main() -> None:
    dist.init_process_group("gloo")
    gpus = torch.cuda.device_count()
    device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu"
    model, prompt, decode = load(dist.get_rank())
    model, prompt, config = model.to(device).eval(), prompt.to(device), model.config

    def generate() -> list[int]:
        # No rank may stop early, because the other ranks need its experts.
        tokens = model.generate(prompt, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
        return list(tokens[0, prompt.shape[1] :].tolist())

    expected = generate()
    shape = config.num_local_experts, config.hidden_size, config.num_experts_per_tok
    with ExpertGroup(None, *shape, max_tokens=256, dtype=model.dtype, device=device, timeout=60) as group:
        for layer in model.model.layers:
            layer.block_sparse_moe.experts = SplitExperts(layer.block_sparse_moe.experts, group)
        tokens = generate()
    verdict = "equal" if tokens == expected else "DIFFER from"
    print(
        f"rank {group.rank}: {decode(tokens)!r}\nrank {group.rank}: the tokens {verdict} the whole model's\n",
        end="",
    )
    dist.destroy_process_group()
    sys.exit(tokens != expected)


if __name__ == "__main__":
    main()
