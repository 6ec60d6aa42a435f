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

_WHOSE = ["endpoint", "address"]
_GAUGES = {
    "peers": "Endpoints that this one knows.",
    "connections": "Connections that it has accepted or made.",
    "regions": "Registered regions.",
    "tickets": "Tickets that it has exported and not revoked.",
    "mappings": "Buffers of peers that it has mapped.",
    "queued_notifications": "Notifications that nobody has read.",
}


class Collector(registry.Collector):
    """Reads the engine's counters when it is scraped, so transfers pay nothing for it."""

    def collect(self) -> Iterable[Metric]:
        everyone = [([stats["name"], stats["address"]], stats) for stats in _native.all_stats()]
        transports = [
            ([*whose, name], counts)
            for whose, stats in everyone
            for name, counts in stats["transports"].items()
        ]
        return [*_by_transport(transports), *_by_endpoint(everyone)]


def _by_transport(rows: list[tuple[list[str], Any]]) -> Iterator[Metric]:
    def counter(name: str, meaning: str, *more: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"crossdock_{name}", meaning, labels=[*_WHOSE, "transport", *more])

    moved = counter("transferred_bytes", "Bytes of successful transfers.", "operation")
    failures = counter("failures", "Transfers that have failed.", "error")
    failovers = counter("failovers", "Times that slices in flight were fenced and sent again.")
    routes = counter("route_cache_lookups", "Whether a ticket's memory was reachable already.", "result")
    latency = HistogramMetricFamily(
        "crossdock_transfer_seconds",
        "How long successful transfers took, from when they were free to start.",
        labels=[*_WHOSE, "transport", "operation"],
    )
    for labels, counts in rows:
        moved.add_metric([*labels, "write"], counts["bytes_written"])
        moved.add_metric([*labels, "read"], counts["bytes_read"])
        failovers.add_metric(labels, counts["failovers"])
        routes.add_metric([*labels, "hit"], counts["route_cache"]["hits"])
        routes.add_metric([*labels, "miss"], counts["route_cache"]["misses"])
        for error, count in counts["failures"].items():
            failures.add_metric([*labels, error], count)
        for operation, found in counts["latency"].items():
            bounds = map(floatToGoString, found["buckets"])
            buckets = list(zip(bounds, itertools.accumulate(found["buckets"].values()), strict=True))
            latency.add_metric([*labels, operation], buckets, found["seconds"])
    yield from (moved, latency, failures, failovers, routes)


def _by_endpoint(rows: list[tuple[list[str], Any]]) -> Iterator[Metric]:
    lookups = CounterMetricFamily(
        "crossdock_registration_cache_lookups",
        "Whether local memory was registered already.",
        labels=[*_WHOSE, "result"],
    )
    reconnects = CounterMetricFamily(
        "crossdock_reconnects", "Times that a peer was connected again.", labels=_WHOSE
    )
    active = GaugeMetricFamily("crossdock_active_transfers", "Transfers that have yet to end.", labels=_WHOSE)
    gauges = {
        name: GaugeMetricFamily(f"crossdock_{name}", meaning, labels=_WHOSE)
        for name, meaning in _GAUGES.items()
    }
    for labels, stats in rows:
        lookups.add_metric([*labels, "hit"], stats["registration_cache"]["hits"])
        lookups.add_metric([*labels, "miss"], stats["registration_cache"]["misses"])
        reconnects.add_metric(labels, stats["reconnects"])
        active.add_metric(labels, stats["transfers"]["active"])
        for name, gauge in gauges.items():
            gauge.add_metric(labels, stats[name])
    yield from (lookups, reconnects, active, *gauges.values())
