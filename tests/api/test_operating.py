"""Metrics, logs, and the diagnosis of a machine."""

import ctypes
import json
import os
import resource
import struct
import subprocess
import sys

import crossdock
import numpy as np
import pytest
from crossdock._diagnosis import diagnose
from crossdock.metrics import Collector
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

HOSTILE = 'a"} 1\nforged_total{x="\\ %s {0} \x1b[2J'


def scrape(endpoint):
    """Returns a function that adds up the samples of one name that have some labels."""
    registry = CollectorRegistry()
    registry.register(Collector())
    families = list(text_string_to_metric_families(generate_latest(registry).decode()))
    assert all(family.name.startswith("crossdock_") for family in families)
    whose = {"endpoint": endpoint.name, "address": endpoint.address}
    return lambda name, **labels: sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"crossdock_{name}" and (whose | labels).items() <= sample.labels.items()
    )


def test_metrics_count_by_transport_and_keep_names_as_text(endpoint):
    data = np.zeros(1 << 20, np.uint8)
    with (
        crossdock.Endpoint(HOSTILE, listen="127.0.0.1") as holder,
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
    assert scrape(holder)("peers") == 0  # it has closed


def test_a_refused_notification_counts_for_the_transport_that_carried_it(endpoint):
    with crossdock.Endpoint(listen="127.0.0.1") as deaf:
        peer = endpoint.open(deaf.export({})).peer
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


def test_a_peers_name_is_one_line_of_text_in_errors(endpoint):
    with crossdock.Endpoint(HOSTILE, listen="127.0.0.1") as owner:
        remote = endpoint.open(owner.export(np.zeros(1)))
    with pytest.raises(crossdock.PeerLost, match="forged_total") as raised:
        endpoint.fetch_add(remote, 1).wait()
    assert str(raised.value).isprintable()


NIC = {"sys/class/infiniband_verbs/uverbs0/dev": "", "dev/infiniband/uverbs0": ""}
GPU = {"sys/bus/pci/devices/0/vendor": "0x10de", "sys/bus/pci/devices/0/class": "0x030200"}
DRIVER = {"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module", "dev/nvidiactl": ""}
SCOPE, PRIVILEGED = (
    "proc/sys/kernel/yama/ptrace_scope",
    {"proc/self/status": "Name:\tx\nCapEff:\t0000000000084000"},
)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({SCOPE: "0"}, {}),
        ({SCOPE: "1"}, {"ptrace_scope": "sysctl kernel.yama.ptrace_scope=0"}),
        ({SCOPE: "2"} | PRIVILEGED, {}),
        ({SCOPE: "3"} | PRIVILEGED, {"ptrace_scope": "restart"}),
        (NIC, {"memlock": "ulimit -l unlimited"}),
        (NIC | PRIVILEGED | {"dev/infiniband/uverbs0": None}, {"rdma_devices": "--device /dev/infiniband"}),
        (GPU, {"gpu_devices": "driver"}),
        (GPU | DRIVER | {"dev/nvidiactl": None}, {"gpu_devices": "--gpus all"}),
        (GPU | DRIVER, {}),
        (NIC | DRIVER | PRIVILEGED, {"peermem": "modprobe nvidia-peermem"}),
        (NIC | DRIVER | PRIVILEGED | {"sys/module/nvidia_peermem/refcnt": "0"}, {}),
        (
            NIC
            | DRIVER
            | PRIVILEGED
            | {"proc/driver/nvidia/version": "NVIDIA UNIX Open Kernel Module for x86_64"},
            {},
        ),
    ],
)
def test_each_fault_of_a_set_up_comes_with_its_remedy(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    for name, text in files.items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    found = {problem.name: problem.remedy for problem in diagnose(tmp_path) if problem.name != "seccomp"}
    assert found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items())


def forbid_cross_memory_calls():
    """As a container's seccomp profile may: load the call's number; if it is that one, fail with EPERM."""
    number = {"x86_64": 310, "aarch64": 270}[os.uname().machine]
    steps = (0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, zero = ctypes.CDLL(None), ctypes.c_ulong(0)
    assert libc.prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert libc.prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(program))) == 0


def test_the_command_shows_a_real_fault():
    command = [sys.executable, "-m", "crossdock", "info"]
    problems = json.loads(
        subprocess.check_output([*command, "--json"], preexec_fn=forbid_cross_memory_calls)
    )["problems"]
    assert "seccomp" in [problem["name"] for problem in problems]
    assert b"SYS_PTRACE" in subprocess.check_output(command, preexec_fn=forbid_cross_memory_calls)
