"""vLLM's hooks. vLLM makes one connector in its scheduler and one in each worker, and calls half of each."""

import sys
from dataclasses import dataclass
from typing import Any

from vllm.config import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from crossdock.connectors.vllm import _model
from crossdock.connectors.vllm._messages import Report, Step
from crossdock.connectors.vllm._metrics import PromMetrics, Stats
from crossdock.connectors.vllm._rank import Rank
from crossdock.connectors.vllm._scheduler import Scheduler, Settings

_SUCCESSES = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED


@dataclass
class _Handshake(base.KVConnectorHandshakeMetadata):
    manifest: bytes


@dataclass
class _StepMetadata(base.KVConnectorMetadata):
    step: Step


@dataclass
class _WorkerMetadata(base.KVConnectorWorkerMetadata):
    report: Report

    def aggregate(self, other: "_WorkerMetadata") -> "_WorkerMetadata":
        return _WorkerMetadata(self.report.joined(other.report))


class CrossdockConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """It leaves `requires_piecewise_for_cudagraph` false: what a graph hides is sent at the step's end."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._settings = Settings.parse(transfer.kv_connector_extra_config)
        _model.require_supported(vllm_config)
        self._rank: Rank | None = None
        if role is base.KVConnectorRole.SCHEDULER:
            self._scheduler = Scheduler(
                self._settings,
                _model.read_groups(kv_cache_config),
                ranks=vllm_config.parallel_config.world_size,
                prefills=transfer.is_kv_producer,
                decodes=transfer.is_kv_consumer,
                lookahead=max(0, vllm_config.num_prefill_lookahead_tokens - 1),
            )

    def shutdown(self) -> None:
        if self.role is base.KVConnectorRole.SCHEDULER:
            self._scheduler.close()
        elif self._rank is not None:
            rank, self._rank = self._rank, None
            rank.close()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """A NIC registers the cache, and a peer on the same host maps it.

        vLLM's extensible cache can be mapped only with EXPORTS_FD. But with that flag vLLM refuses to start
        wherever the cache can't be extensible, as on the CPU or with `kv_cache_memory_bytes`.
        """
        return kv_transfer.KVCacheAccess.REGISTERS | kv_transfer.KVCacheAccess.LEGACY_IPC

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # The scheduler's hooks.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], _Handshake]) -> None:
        if len(metadata) != (ranks := self._vllm_config.parallel_config.world_size):
            raise ValueError(f"CrossdockConnector has heard from {len(metadata)} of {ranks} workers")
        self._scheduler.start([metadata[rank].manifest for rank in sorted(metadata)], self._kv_cache_manager)

    def set_xfer_handshake_metadata(self, metadata: dict[int, _Handshake]) -> None:
        self.set_xfer_handshake_metadata_pp_aware({(0, rank): each for rank, each in metadata.items()})

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        count = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return count, bool(count)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """vLLM doesn't clear the new blocks of the groups named here, and a load may fill only a part of its
        last block. In a hybrid model, the rest could hold another group's bytes, which read as NaN.
        """
        return ()

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.on_allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _StepMetadata:
        return _StepMetadata(self._scheduler.build_step(scheduler_output))

    def update_connector_output(self, connector_output: Any) -> None:
        metadata = connector_output.kv_connector_worker_meta
        self._scheduler.on_results(connector_output.finished_recving, metadata and metadata.report)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """vLLM may free the request at once, since its offers have pinned their blocks."""
        return False, self._scheduler.finish(request, request.status in _SUCCESSES)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished(request, block_ids)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy

    # The workers' hooks. vLLM may call some of them before it has made the cache.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        parts = _model.read_parts(self._vllm_config, self._kv_cache_config, kv_caches)
        self.shutdown()
        transfer, parallel = self._kv_transfer_config, self._vllm_config.parallel_config
        name = f"vllm-{transfer.engine_id[:64]}-{parallel.rank}"
        # Data-parallel engines may step together, and a stage's empty step may stand before one with work.
        may_wait = parallel.data_parallel_size == parallel.pipeline_parallel_size == 1
        self._rank = Rank(name, parts, self._settings.lease, may_wait)

    def unregister_kv_caches(self) -> None:
        if self._rank is not None:
            self._rank.sleep()

    def restore_kv_caches(self) -> None:
        if self._rank is not None:
            self._rank.wake()

    def get_handshake_metadata(self) -> _Handshake | None:
        return None if self._rank is None else _Handshake(self._rank.manifest)

    def bind_connector_metadata(self, connector_metadata: _StepMetadata) -> None:
        """Loads start here and not in `start_load_kv`, which follows the step's forward pass."""
        super().bind_connector_metadata(connector_metadata)
        if self._rank is not None:
            self._rank.begin_step(connector_metadata.step)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """The step's loads have begun already."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        if self._rank is not None:
            self._rank.layer_computed(layer_name)

    def wait_for_save(self) -> None:
        """One of vLLM's model runners calls this in a `finally`, and so also when the forward pass raises."""
        if self._rank is not None:
            self._rank.end_step(computed=sys.exc_info()[0] is None)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        if self._rank is None or (ended := self._rank.poll()) is None:
            return base.KVConnectorTransferResults()
        return base.KVConnectorTransferResults(
            finished_recving=ended.loads, failed_recving=ended.failed_loads
        )

    def build_connector_worker_meta(self) -> _WorkerMetadata | None:
        report = self._rank and self._rank.take_report()
        return _WorkerMetadata(report) if report else None

    def get_kv_connector_stats(self) -> Stats | None:
        observations = self._rank and self._rank.take_observations()
        return Stats(observations) if observations else None
