"""The connector's figures, in vLLM's log and among its Prometheus metrics."""

import statistics
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

_PREFIX = "vllm:crossdock_"
_SECONDS = "load_seconds"
_BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30
_COUNTERS = {
    "loaded_bytes": "Bytes that have arrived from prefill servers.",
    "pushed_bytes": "Bytes that were sent during the prefill.",
    "pulled_bytes": "Bytes that decode servers have read after the prefill.",
    "failed_loads": "Loads that have failed, for each rank.",
    "expired_offers": "Chunks that no decode server took within the lease, for each rank.",
    "failed_offers": "Chunks whose hand-off has failed in another way, for each rank.",
}


@dataclass
class Stats(KVConnectorStats):
    """`data` has a list of values for each metric."""

    def reset(self) -> None:
        self.data: dict[str, list[float]] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        names = self.data.keys() | other.data.keys()
        return Stats({name: self.data.get(name, []) + other.data.get(name, []) for name in names})

    def reduce(self) -> dict[str, float]:
        totals = {name: sum(self.data[name]) for name in _COUNTERS if name in self.data}
        if seconds := self.data.get(_SECONDS):
            totals |= {"loads": len(seconds), "median_load_ms": round(1000 * statistics.median(seconds), 2)}
        return totals


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, types: Any, labels: list[str], engines: dict[int, list[object]]) -> None:
        super().__init__(config, types, labels, engines)
        metrics = {
            name: self._counter_cls(name=_PREFIX + name, documentation=text, labelnames=labels)
            for name, text in _COUNTERS.items()
        }
        metrics[_SECONDS] = self._histogram_cls(
            name=_PREFIX + _SECONDS,
            documentation="The time of each rank's loads. That of a push includes the prefill.",
            labelnames=labels,
            buckets=_BUCKETS,
        )
        self._metrics = {
            engine: {name: metric.labels(*values) for name, metric in metrics.items()}
            for engine, values in engines.items()
        }

    def observe(self, transfer_stats_data: dict[str, list[float]], engine_idx: int = 0) -> None:
        metrics = self._metrics[engine_idx]
        for name, values in transfer_stats_data.items():
            for value in values:
                (metrics[name].observe if name == _SECONDS else metrics[name].inc)(value)
