"""Reads what the connector needs from vLLM's configuration and caches, and refuses what it can't hand off.

vLLM 0.32 gives a cache group's policy by the class of its spec, and 0.36 by the class of its manager.
"""

import json
import math
import re
from typing import Any

import torch
import vllm
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

from crossdock.connectors.vllm._groups import Group, Kind
from crossdock.connectors.vllm._parts import Layer, Outline, Parts, Ranks, outline
from crossdock.connectors.vllm._splits import state_splits

_KINDS = {
    "FullAttentionManager": Kind.FULL,
    "FullAttentionSpec": Kind.FULL,
    "MLAAttentionSpec": Kind.FULL,
    "SlidingWindowManager": Kind.WINDOW,
    "SlidingWindowSpec": Kind.WINDOW,
    "ChunkedLocalAttentionManager": Kind.WINDOW,
    "ChunkedLocalAttentionSpec": Kind.WINDOW,
    "MambaManager": Kind.STATE,
    "MambaSpec": Kind.STATE,
}
# These backends keep an unpacked token where the tensor's axes say. Others may reorder a block's values.
_PLAIN_BACKENDS = {
    *("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"),
    *("FLASHMLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "CUTLASS_MLA", "TRITON_MLA"),
}
_PLAIN_QUANTIZATIONS = {"NONE", "FP8_PER_TENSOR"}
_KV_HEAD_SETTINGS = re.compile("key_value_heads|kv_heads|heads_in_group|attention_groups")


def require_supported(config: Any) -> None:
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    prefills = transfer.is_kv_producer
    refused = {
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        # Without these hooks, peers would go on using the memory that the cache had before it slept.
        f"sleep mode under vLLM {vllm.__version__}; use 0.36 or later": config.model_config.enable_sleep_mode
        and not hasattr(KVConnectorBase_V1, "unregister_kv_caches"),
        "ReplaySSM": getattr(config.cache_config, "use_replayssm", False),
        "enable_kv_checksum": getattr(transfer, "enable_kv_checksum", False),
        # A chunk leaves before the step's outcome is known, so a step that fails must end the engine.
        "enable_fault_tolerance on a prefill server": prefills and parallel.enable_fault_tolerance,
        # That runner never tells the first stages that a step has ended.
        "a draft model with pipeline stages on a prefill server, under the V1 model runner": prefills
        and parallel.pipeline_parallel_size > 1
        and config.speculative_config is not None
        and not getattr(config, "use_v2_model_runner", True),
    }
    for feature, used in refused.items():
        if used:
            raise _unsupported(feature)


def read_groups(cache_config: Any) -> dict[int, Group]:
    groups = {}
    for index, group in enumerate(cache_config.kv_cache_groups):
        specs = _layer_specs(group)
        if hasattr(group, "manager_cls"):
            policies, block_tokens = [group.manager_cls.__name__], group.block_size
        else:
            listed = list(specs.values()) or _inner_specs(group.kv_cache_spec)
            policies, block_tokens = [type(spec).__name__ for spec in listed], group.kv_cache_spec.block_size
        if "EncoderOnlyAttentionSpec" in policies:  # Such layers have no cache.
            continue
        if unknown := set(policies) - _KINDS.keys():
            raise _unsupported(f"a cache of the kind {min(unknown)}")
        if group.host_resident or not group.enable_kv_transfer:
            raise _unsupported("a cache group that is on the host, or that vLLM keeps from connectors")
        groups[index] = Group(_KINDS[policies[0]], block_tokens)
        for name, spec in specs.items():
            wanted = MambaSpec if groups[index].kind is Kind.STATE else AttentionSpec
            if not isinstance(spec, wanted) or (wanted is AttentionSpec and spec.tokens_per_state != 1):
                raise _unsupported(f"the compressed or compound cache of {name}")
        if getattr(group, "prefix_replay_tokens", 0):
            raise _unsupported("a sliding window that is replayed")
    if not groups:
        raise _unsupported("a model that has no KV cache")
    return groups


def read_parts(config: Any, cache_config: Any, caches: dict[str, torch.Tensor]) -> Parts:
    """Every pipeline stage must call this, since the stages tell each other their layers."""
    groups, tp, pp = read_groups(cache_config), get_tp_group(), get_pp_group()
    layers: dict[int, list[Layer]] = {}
    for index in groups:
        specs = _layer_specs(cache_config.kv_cache_groups[index])
        layers[index] = [
            _read_layer(config, name, spec, caches[name], tp.world_size)
            for name, spec in specs.items()
            if getattr(_module(config, name), "kv_sharing_target_layer_name", None) is None
        ]
    stages: list[Outline] = pp.world_size * [outline(layers)]
    if pp.world_size > 1:
        torch.distributed.all_gather_object(stages, outline(layers), group=pp.cpu_group)
    model = config.model_config
    name = f"{model.model}@{model.revision}" if model.revision else model.model
    identity = f"{name}; cache dtype {config.cache_config.cache_dtype}"
    if isinstance(model.hf_overrides, dict) and model.hf_overrides:  # They may change RoPE, for example.
        identity += f"; overrides {json.dumps(model.hf_overrides, sort_keys=True, default=str)}"
    return Parts(identity, groups, layers, Ranks(tp.rank_in_group, tp.world_size, pp.rank_in_group, stages))


def _unsupported(feature: str) -> ValueError:
    return ValueError(f"CrossdockConnector does not support {feature}")


def _inner_specs(spec: Any) -> list[Any]:
    return list(spec.kv_cache_specs.values()) if hasattr(spec, "kv_cache_specs") else [spec]


def _layer_specs(group: Any) -> dict[str, Any]:
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    spec = group.kv_cache_spec
    if hasattr(spec, "kv_cache_specs"):
        return {name: spec.kv_cache_specs[name] for name in group.layer_names if name in spec.kv_cache_specs}
    return dict.fromkeys(group.layer_names, spec)


def _module(config: Any, layer: str) -> Any:
    return config.compilation_config.static_forward_context.get(layer)


def _read_layer(config: Any, name: str, spec: Any, cache: torch.Tensor, tp_size: int) -> Layer:
    if not isinstance(cache, torch.Tensor) or cache.dim() != 4 or cache.device.type not in ("cpu", "cuda"):
        raise _unsupported(f"the cache of {name}, which is not one CPU or CUDA tensor with four axes")
    module = _module(config, name)
    if isinstance(spec, MambaSpec):
        return _read_state(name, spec, cache, module, tp_size)
    # The V1 model runner doesn't mark a draft model's layers.
    may_draft = getattr(module, "is_draft_layer", False) or (
        config.speculative_config is not None and not getattr(config, "use_v2_model_runner", True)
    )
    kv_heads = cache.shape[1] * tp_size
    if cache.shape[1] == 1:  # Ranks may share a head. To take them for distinct can only cause a mismatch.
        known = spec.max_tp_shards or (None if may_draft else _model_heads(config.model_config))
        kv_heads = min(tp_size, known or tp_size)
    # With micro-batches a layer is saved once for each, and a draft model's layer once for each draft token.
    streams = not may_draft and not config.parallel_config.use_ubatching
    return Layer(name, (cache,), _packing(spec, cache, module, tp_size, kv_heads), kv_heads, streams=streams)


def _model_heads(model: Any) -> int | None:
    """The model's KV heads, if its configuration gives one number for all layers."""
    settings = _KV_HEAD_SETTINGS.findall(repr(model.hf_text_config.to_dict()))
    if len(settings) != 1 or model.model_arch_config.per_layer_overrides:
        return None
    return int(model.get_total_num_kv_heads())


def _packing(spec: Any, cache: torch.Tensor, module: Any, tp_size: int, kv_heads: int) -> str:
    backend = module.get_attn_backend().get_name()
    dense = spec.state_content_bytes is None and spec.num_head_slots is None
    if backend in _PLAIN_BACKENDS and dense and spec.kv_quant_mode.name in _PLAIN_QUANTIZATIONS:
        return ""
    facts = [f"vLLM {vllm.__version__}", backend, f"blocks of {cache.shape[2]}"]
    if backend == "CPU_ATTN":  # It packs each head by itself, in a way that depends on the instruction set.
        facts.append(getattr(module, "isa", None) or torch.backends.cpu.get_cpu_capability())
    elif kv_heads > 1:
        facts += [f"TP {tp_size}", "head-major" if cache.stride(1) >= cache.stride(2) else "token-major"]
    return ", ".join(facts)


def _read_state(name: str, spec: Any, cache: torch.Tensor, module: Any, tp_size: int) -> Layer:
    """vLLM gives each slot as one row of bytes, in which the layer's states lie end to end."""
    if hasattr(spec, "split_states"):
        states = spec.split_states(cache)
    else:
        sizes = [
            math.prod(shape) * dtype.itemsize for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)
        ]
        rows = torch.split(cache[:, 0, 0, : sum(sizes)], sizes, dim=1)
        states = tuple(
            row.view(dtype).view(-1, *shape)
            for row, shape, dtype in zip(rows, spec.shapes, spec.dtypes, strict=True)
        )
    dim_first = is_conv_state_dim_first()
    groups = getattr(module, "model_n_groups", None) or getattr(
        getattr(module, "norm", None), "n_groups", None
    )
    kind = "REPLICATED" if spec.tp_replicated else spec.mamba_type.name
    splits = state_splits(kind, spec.shapes, tp_size, dim_first, groups)
    packing = f"{spec.mamba_type.name} on {cache.device.type}, layout {'DS' if dim_first else 'SD'}"
    return Layer(name, tuple(states), packing, splits=splits)
