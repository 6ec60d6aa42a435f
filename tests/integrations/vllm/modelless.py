"""vLLM's own engine, scheduler and cache planning, around workers that run the toy model in this process."""

import copy
import functools
import itertools
import pickle
import time
from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from connectors import toy_model
from connectors.toy_model import HEAD_SIZE, WINDOW, Outcome
from crossdock.connectors.vllm import _model, register
from servers import MODEL
from vllm import SamplingParams, config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine import FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.utils import allocate_kv_cache

HAS_MANAGER_CONFIGS = hasattr(specs, "ManagerConfig")  # As vLLM 0.36 has.


@functools.cache
def model_config():
    return config.ModelConfig(
        MODEL, dtype="float32", max_model_len=512, skip_tokenizer_init=True, enforce_eager=True
    )


def make_config(setup, prefix_caching=False, asynchronous=False, policy="fail"):
    model = copy.deepcopy(model_config())
    model.hf_text_config.num_key_value_heads = model.model_arch_config.total_num_kv_heads = toy_model.KV_HEADS
    transfer = config.KVTransferConfig(
        kv_connector="CrossdockConnector",
        kv_role=setup.role,
        kv_load_failure_policy=policy,
        kv_connector_extra_config={"key_file": setup.key_file, "lease": setup.lease},
    )
    scheduler = config.SchedulerConfig(
        max_model_len=512,
        is_encoder_decoder=False,
        max_num_batched_tokens=setup.step_tokens,
        max_num_seqs=setup.step_tokens,
        async_scheduling=asynchronous,
    )
    cache = config.CacheConfig(
        block_size=setup.block, enable_prefix_caching=prefix_caching, num_gpu_blocks_override=setup.blocks
    )
    register()
    with mock.patch.object(type(current_platform), "check_and_update_config"):  # It has a CPU's limits.
        made = config.VllmConfig(model, cache, scheduler_config=scheduler, kv_transfer_config=transfer)
    parallel = made.parallel_config
    parallel.tensor_parallel_size, parallel.pipeline_parallel_size = setup.tp, setup.pp
    parallel.world_size = setup.tp * setup.pp
    model.revision = setup.model
    if "mamba" in setup.layers:
        cache.mamba_block_size = setup.block if prefix_caching else 512
        if not HAS_MANAGER_CONFIGS:
            cache.mamba_cache_mode = "align" if prefix_caching else "none"
    return made


def layer_name(layer):
    return f"model.layers.{layer}.attn"


def layer_config(setup, layer, cache_config):
    """What a layer tells vLLM's planning."""
    kind, heads = setup.layers[layer], len(setup.heads(layer, 0))
    fields = {
        "block_size": setup.block,
        "num_kv_heads": heads,
        "head_size": HEAD_SIZE,
        "dtype": torch.float32,
    }
    manager, policy, spec = managers.FullAttentionManager, {}, getattr(specs, "FullAttentionSpec", None)
    if kind == "latent":
        spec, fields = specs.MLAAttentionSpec, fields | {"max_tp_shards": 1}
    elif kind == "window":
        manager, policy = managers.SlidingWindowManager, {"sliding_window": WINDOW}
        spec = getattr(specs, "SlidingWindowSpec", None)
    elif kind == "mamba":
        manager, spec = managers.MambaManager, specs.MambaSpec
        fields = {"block_size": cache_config.mamba_block_size, "shapes": setup.state_shapes()}
        fields |= {"dtypes": 2 * (torch.float32,), "page_size_padded": setup.block * heads * 8 * HEAD_SIZE}
        if HAS_MANAGER_CONFIGS:
            policy = {"enable_prefix_caching": cache_config.enable_prefix_caching}
        else:
            policy = {"mamba_cache_mode": cache_config.mamba_cache_mode}
    if HAS_MANAGER_CONFIGS:
        return manager.layer_config((spec or specs.AttentionSpec)(**fields), **policy)
    return spec(**fields, **policy)


class Worker:
    def __init__(self, setup, vllm_config, stage, rank):
        self.setup, self.config, self.stage, self.rank = setup, vllm_config, stage, rank
        self.layers = setup.stage(stage)
        backend = SimpleNamespace(get_name=lambda: "CPU_ATTN" if setup.packed else "FLASH_ATTN")
        for layer in self.layers:
            vllm_config.compilation_config.static_forward_context[layer_name(layer)] = SimpleNamespace(
                get_attn_backend=lambda: backend,
                is_draft_layer=setup.layers[layer] == "draft",
                model_n_groups=1,
            )

    def get_kv_cache_spec(self):
        return {layer_name(n): layer_config(self.setup, n, self.config.cache_config) for n in self.layers}

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC" if self.setup.tp > 1 and not self.setup.packed else "LBHNC"]

    def determine_available_memory(self):
        return 1 << 24

    def get_kv_connector_handshake_metadata(self):
        return {(self.stage, self.rank): self.connector.get_handshake_metadata()}

    def allocate(self, cache_config):
        groups, kernel_block = cache_config.kv_cache_groups, self.setup.kernel_block
        layout = KVCacheLayout[self.get_supported_kv_cache_layouts()[0]]
        sizes = kernel_block and len(groups) * [kernel_block]
        self.caches = allocate_kv_cache(cache_config, torch.device("cpu"), layout, sizes)
        self.group_of = {name: index for index, group in enumerate(groups) for name in group.layer_names}
        self.connector = KVConnectorFactory.create_connector(
            self.config, KVConnectorRole.WORKER, cache_config
        )

    def register(self, outlines):
        """`outlines` stands for the process group of the pipeline's stages."""

        def gather(stages, own, group):
            outlines[self.stage] = own
            stages[:] = [each or own for each in outlines]

        groups = {
            "get_tp_group": lambda: SimpleNamespace(rank_in_group=self.rank, world_size=self.setup.tp),
            "get_pp_group": lambda: SimpleNamespace(
                rank_in_group=self.stage, world_size=self.setup.pp, cpu_group=None
            ),
        }
        with mock.patch.multiple(_model, **groups), mock.patch("torch.distributed.all_gather_object", gather):
            self.connector.register_kv_caches(self.caches)

    def tensors(self, layer):
        cache = self.caches[layer_name(layer)].numpy()
        if self.setup.layers[layer] != "mamba":
            return (cache,)
        conv, ssm = self.setup.state_shapes()
        rows, size = cache[:, 0, 0].view(np.float32), np.prod(conv)
        return rows[:, :size].reshape(-1, *conv), rows[:, size : size + np.prod(ssm)].reshape(-1, *ssm)

    def run_step(self, metadata, forward):
        """Calls the hooks in the order of vLLM's model runners."""
        connector = self.connector
        connector.handle_preemptions(metadata)
        connector.bind_connector_metadata(metadata)
        try:
            forward(self)
        finally:
            connector.start_load_kv(None)
            connector.wait_for_save()
        results = connector.get_transfer_results(set())
        output = KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_cache_events=connector.get_kv_connector_kv_cache_events(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return output


class InProcessExecutor(Executor):
    engine = None

    def _init_executor(self):
        setup = self.engine.setup
        ranks = itertools.product(range(setup.pp), range(setup.tp))
        self.workers = self.engine.workers = [Worker(setup, self.vllm_config, *each) for each in ranks]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        return [getattr(worker, method)(*args) for worker in self.workers if hasattr(worker, method)]

    def initialize_from_config(self, kv_cache_configs):
        for worker, cache_config in zip(self.workers, kv_cache_configs, strict=True):
            worker.allocate(cache_config)
        outlines = self.engine.setup.pp * [None]
        for worker in self.workers * min(2, len(outlines)):  # The first round only fills `outlines`.
            worker.register(outlines)

    def check_health(self):
        pass

    def execute_model(self, scheduler_output, non_block=False):
        self.output = Future()
        self.output.set_result(self.kv_output_aggregator.aggregate(self.engine.execute(scheduler_output)))
        return self.output

    def sample_tokens(self, grammar_output, non_block=False):
        return self.output


class VllmEngine:
    def __init__(self, setup, **options):
        self.setup, self.names, self.outcomes, self.observed = setup, itertools.count(), {}, Counter()
        executor = type("Executor", (InProcessExecutor,), {"engine": self})
        with mock.patch("vllm.v1.engine.core.freeze_gc_heap"):
            self.core = EngineCore(make_config(setup, **options), executor, False)
        self.scheduler = self.core.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool

    def add(self, prompt, params=None, max_tokens=1, cache_salt=None):
        name, extra = str(next(self.names)), {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra)
        hasher = self.core.request_block_hasher
        self.scheduler.add_request(
            Request(name, list(prompt), sampling, None, cache_salt=cache_salt, block_hasher=hasher)
        )
        return self.outcomes.setdefault(name, Outcome())

    def name_of(self, outcome):
        return next(name for name, each in self.outcomes.items() if each is outcome)

    def abort(self, outcome):
        self.core.abort_requests([self.name_of(outcome)])
        outcome.ended = True

    def preempt(self, outcome):
        request = self.scheduler.requests[self.name_of(outcome)]
        self.scheduler.running.remove(request)
        self.scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)

    def used_blocks(self):
        return self.setup.blocks - 1 - self.pool.get_num_free_blocks()

    def tensors(self, layer):
        return self.workers[0].tensors(layer)

    def is_idle(self):
        return not self.scheduler.has_requests() and not self.core.batch_queue

    def sleep(self):
        for worker in self.workers:
            worker.connector.unregister_kv_caches()

    def wake(self):
        for worker in self.workers:
            worker.connector.restore_kv_caches()
        ranks = self.core.model_executor.get_kv_connector_handshake_metadata()
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(dict(one.popitem() for one in ranks))

    def close(self):
        for connector in self.scheduler.connector, *(worker.connector for worker in self.workers):
            connector.shutdown()

    def step(self, after_layer=lambda layer: None):
        self.after_layer = after_layer
        for outputs in (self.core.step_fn()[0] or {}).values():
            for output in outputs.outputs:
                if output.finished:
                    outcome = self.outcomes[output.request_id]
                    outcome.ended, outcome.params = True, output.kv_transfer_params
                    outcome.failed = output.finish_reason is FinishReason.ERROR
        self.spoil_unused_blocks()

    def execute(self, scheduled):
        manager, work, sampled = self.scheduler.kv_cache_manager, [], []
        for name, count in scheduled.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            stop = request.num_computed_tokens
            tokens = [*request.all_token_ids, *request.num_output_placeholders * [7]]
            work.append((manager.get_block_ids(name), tokens, stop - count, stop))
            sampled.append([7] if stop >= request.num_tokens else [])
            self.outcomes[name].computed += count

        def forward(worker):
            for layer in worker.layers:
                group = worker.group_of[layer_name(layer)]
                block_tokens = manager.coordinator.single_type_managers[group].block_size
                for tables, *rest in work:
                    tensors = worker.tensors(layer)
                    toy_model.compute(
                        self.setup, layer, worker.rank, tensors, tables[group], block_tokens, *rest
                    )
                if self.setup.layers[layer] != "mamba":
                    worker.connector.save_kv_layer(layer_name(layer), None, None)
                self.after_layer(layer)

        names, outputs = list(scheduled.num_scheduled_tokens), []
        tokens = {"req_ids": names, "sampled_token_ids": sampled}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
            tokens["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        for worker in self.workers:
            output = worker.run_step(pickle.loads(pickle.dumps(scheduled.kv_connector_metadata)), forward)
            if stats := output.kv_connector_stats:
                self.observed.update({name: sum(values) for name, values in stats.data.items()})
            output = pickle.loads(pickle.dumps(output))
            outputs.append(ModelRunnerOutput(**tokens, kv_connector_output=output))
        return outputs

    def spoil_unused_blocks(self):
        """A block that is freed too early is then seen to be wrong."""
        unused = [each.block_id for each in self.pool.blocks[1:] if not each.ref_cnt and not each.block_hash]
        for worker in self.workers:
            for cache in worker.caches.values():
                cache.unflatten(0, (self.setup.blocks, -1))[unused] = -1
