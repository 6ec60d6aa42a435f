"""Prometheus metrics for every endpoint of this process. docs/operating.md lists them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from crossdock import _native
from crossdock._runtime.extras import needs_extra

with needs_extra("crossdock.metrics", "metrics"):
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
    from prometheus_client.utils import floatToGoString

__all__ = ["Collector"]

_ENDPOINT_LABELS = ["endpoint", "address"]
# The keys of `Endpoint.stats()` that become gauges of the same name.
_GAUGES = {
    "peers": "Peers that the endpoint knows.",
    "connections": "Connections that the endpoint has accepted or made.",
    "regions": "Registered regions.",
    "tickets": "Tickets that the endpoint has exported and not revoked.",
    "mappings": "Peers' buffers that the endpoint has mapped.",
    "queued_notifications": "Notifications that nobody has read.",
}


# The label values of an endpoint or of one of its transports, and the matching part of `Endpoint.stats()`.
_Row = tuple[list[str], Any]


class Collector(registry.Collector):
    """Reads the engine's counters only during a scrape, so metrics add no cost to a transfer."""

    def collect(self) -> Iterable[Metric]:
        endpoints = [([stats["name"], stats["address"]], stats) for stats in _native.all_stats()]
        transports = [
            ([*labels, name], counts)
            for labels, stats in endpoints
            for name, counts in stats["transports"].items()
        ]
        return [*_transport_metrics(transports), *_endpoint_metrics(endpoints)]


def _transport_metrics(rows: list[_Row]) -> Iterator[Metric]:
    def counter(name: str, description: str, *extra_labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(
            f"crossdock_{name}", description, labels=[*_ENDPOINT_LABELS, "transport", *extra_labels]
        )

    transferred = counter("transferred_bytes", "Bytes of successful transfers.", "operation")
    failures = counter("failures", "Transfers that have failed.", "error")
    failovers = counter("failovers", "Times that slices in flight were fenced and sent again.")
    compressed = counter("compressed_bytes", "Bytes that have travelled compressed, by their own length.")
    saved = counter("compression_saved_bytes", "Bytes that compression has kept off the network.")
    routes = counter("route_cache_lookups", "Whether a ticket's memory was reachable already.", "result")
    latency = HistogramMetricFamily(
        "crossdock_transfer_seconds",
        "How long successful transfers took, from when they were free to start.",
        labels=[*_ENDPOINT_LABELS, "transport", "operation"],
    )
    for labels, counts in rows:
        transferred.add_metric([*labels, "write"], counts["bytes_written"])
        transferred.add_metric([*labels, "read"], counts["bytes_read"])
        failovers.add_metric(labels, counts["failovers"])
        compressed.add_metric(labels, counts["compression"]["bytes"])
        saved.add_metric(labels, counts["compression"]["saved_bytes"])
        routes.add_metric([*labels, "hit"], counts["route_cache"]["hits"])
        routes.add_metric([*labels, "miss"], counts["route_cache"]["misses"])
        for error, count in counts["failures"].items():
            failures.add_metric([*labels, error], count)
        for operation, histogram in counts["latency"].items():
            bounds = map(floatToGoString, histogram["buckets"])
            buckets = list(zip(bounds, itertools.accumulate(histogram["buckets"].values()), strict=True))
            latency.add_metric([*labels, operation], buckets, histogram["seconds"])
    yield from (transferred, latency, failures, failovers, routes, compressed, saved)


def _endpoint_metrics(rows: list[_Row]) -> Iterator[Metric]:
    lookups = CounterMetricFamily(
        "crossdock_registration_cache_lookups",
        "Whether local memory was registered already.",
        labels=[*_ENDPOINT_LABELS, "result"],
    )
    reconnects = CounterMetricFamily(
        "crossdock_reconnects", "Times that a peer was connected again.", labels=_ENDPOINT_LABELS
    )
    active = GaugeMetricFamily(
        "crossdock_active_transfers", "Transfers that have yet to end.", labels=_ENDPOINT_LABELS
    )
    gauges = {
        name: GaugeMetricFamily(f"crossdock_{name}", description, labels=_ENDPOINT_LABELS)
        for name, description in _GAUGES.items()
    }
    for labels, stats in rows:
        lookups.add_metric([*labels, "hit"], stats["registration_cache"]["hits"])
        lookups.add_metric([*labels, "miss"], stats["registration_cache"]["misses"])
        reconnects.add_metric(labels, stats["reconnects"])
        active.add_metric(labels, stats["transfers"]["active"])
        for name, gauge in gauges.items():
            gauge.add_metric(labels, stats[name])
    yield from (lookups, reconnects, active, *gauges.values())
