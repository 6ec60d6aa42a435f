"""A vLLM plugin that lets CPU ranks take vLLM's own path for DeepEP's normal mode, on `crossdock.deep_ep`.

vLLM sets that path up only for GPUs. The plugin changes nothing between vLLM's calls and the buffer.
"""

import functools
import sys


def register():
    from crossdock import deep_ep

    if "deep_ep" not in sys.modules:
        sys.modules["deep_ep"] = deep_ep
        offer_deep_ep_to_cpus()
        skip_other_ranks_experts()


def offer_deep_ep_to_cpus():
    from vllm.distributed.device_communicators import all2all
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ht import DeepEPHTPrepareAndFinalize

    all2all.has_deep_ep = lambda: True
    all2all_utils.DeepEPHTPrepareAndFinalize = DeepEPHTPrepareAndFinalize
    construct = CpuCommunicator.__init__

    @functools.wraps(construct)
    def construct_with_deep_ep(self, *arguments, **options):
        construct(self, *arguments, **options)
        if self.use_all2all:
            self.all2all_manager = all2all.DeepEPHTAll2AllManager(self.cpu_group)

    CpuCommunicator.__init__ = construct_with_deep_ep


def skip_other_ranks_experts():
    """The CPU's kernel ignores `expert_map`. This also logs what has arrived, for the test to read."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    apply = CPUUnquantizedExperts.apply

    def apply_local_experts(self, *, topk_ids, topk_weights, expert_map, **options):
        local_ids = expert_map[topk_ids.long()]
        ours = local_ids >= 0
        # vLLM's other ways to share experts give each rank every token.
        assert ours.any(1).all(), "a token has come to a rank that has none of its experts"
        print(f"experts from {int((expert_map >= 0).int().argmax())} got {len(ours)} rows", flush=True)
        if len(ours):
            routing = {
                "topk_ids": local_ids.where(ours, 0).int(),
                "topk_weights": topk_weights.where(ours, 0),
            }
            apply(self, expert_map=expert_map, **routing, **options)

    CPUUnquantizedExperts.apply = apply_local_experts
