"""The Prometheus metrics, and the counters of `Endpoint.stats()` that they are made from."""

import os

import crossdock
import numpy as np
import pytest
from crossdock.metrics import Collector
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

# Unless it is escaped, this name adds a sample to the scrape and clears the terminal.
AWKWARD_NAME = 'a"} 1\nforged_total{x="\\ %s {0} \x1b[2J'


def scrape(endpoint):
    """Returns a function that adds up the endpoint's samples with a given name and labels."""
    registry = CollectorRegistry()
    registry.register(Collector())
    families = list(text_string_to_metric_families(generate_latest(registry).decode()))
    assert all(family.name.startswith("crossdock_") for family in families)
    own_labels = {"endpoint": endpoint.name, "address": endpoint.address}
    return lambda name, **labels: sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"crossdock_{name}" and (own_labels | labels).items() <= sample.labels.items()
    )


def test_metrics_count_by_transport_and_escape_names(endpoint):
    data = np.zeros(1 << 20, np.uint8)
    with (
        crossdock.Endpoint(AWKWARD_NAME, listen="127.0.0.1") as holder,
        crossdock.Endpoint(listen="127.0.0.1", transports=["tcp"]) as far,
    ):
        region = endpoint.allocate(len(data))
        for _ in range(3):
            holder.write(data, holder.open(endpoint.export(region))).wait()
        ticket = far.export(data.copy())
        remote = holder.open(ticket)
        holder.read(remote[:100], data[:100]).wait()
        far.revoke(ticket)
        crossdock.wait([holder.read(remote, data), holder.read(holder.open(ticket), data)])
        total = scrape(holder)

    assert total("transferred_bytes_total", transport="shm", operation="write") == 3 << 20
    assert total("transferred_bytes_total", operation="read") == 100
    writes = {"transport": "shm", "operation": "write"}
    assert (
        total("transfer_seconds_count", **writes)
        == total("transfer_seconds_bucket", le="+Inf", **writes)
        == 3
    )
    assert total("transfer_seconds_sum", **writes) > 0
    assert [total("failures_total", transport=name, error="AccessDenied") for name in ("tcp", "none")] == [
        1,
        1,
    ]
    assert [
        total("route_cache_lookups_total", transport="shm", result=result) for result in ("hit", "miss")
    ] == [2, 1]
    assert total("registration_cache_lookups_total") > 0
    assert total("peers") == 2
    assert scrape(holder)("peers") == 0  # A closed endpoint is not reported.


def test_a_refused_notification_counts_for_the_transport_that_carried_it(endpoint):
    with crossdock.Endpoint(listen="127.0.0.1") as receiver:
        peer = endpoint.open(receiver.export({})).peer
        for _ in range(16):
            endpoint.notify(peer, bytes(1 << 20)).wait()
        with pytest.raises(crossdock.LimitExceeded):
            endpoint.notify(peer, bytes(1 << 20)).wait()
    assert scrape(endpoint)("failures_total", transport="shm", error="LimitExceeded") == 1


def test_each_latency_lies_in_its_own_bucket(endpoint):
    endpoint.fetch_add(endpoint.open(endpoint.export(np.zeros(1, np.uint64))), 1).wait()
    found = endpoint.stats()["transports"]["shm"]["latency"]["fetch_add"]
    (bound,) = (bound for bound, count in found["buckets"].items() if count)
    assert bound / 2 < found["seconds"] <= bound


def test_a_forked_child_reports_none_of_its_parents_endpoints(endpoint):
    if (child := os.fork()) == 0:
        os._exit(sum(len(family.samples) for family in Collector().collect()))
    assert os.waitpid(child, 0)[1] == 0
