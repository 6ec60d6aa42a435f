"""`crossdock bench`. The tests of `bench ep` are in tests/ep/test_programs.py."""

import json

import pytest
from harness.routes import TCP_NAMESPACES, on_route

from cli import reports
from cli.running import QUICK_BENCH, run, server_on


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ("shm", "mapped")),
        (["--transport=tcp", "--ordinary"], ("tcp", "stream")),
        pytest.param(["--device=cuda:0"], ("cuda_ipc", "kernel"), marks=pytest.mark.gpu),
    ],
)
def test_bench_measures_between_two_local_processes(options, expected):
    report = json.loads(run("bench", "--json", *QUICK_BENCH, *options).stdout)
    assert not reports.BENCH.missing_from(report)
    results = report["results"]
    assert [(row["operation"], row["block_size"]) for row in results[::2]] == [
        ("write", 1 << n) for n in (3, 12, 15, 22)
    ]
    assert {(row["transport"], row["path"]) for row in results} == {expected}


@on_route(TCP_NAMESPACES)
def test_bench_measures_between_two_hosts(cluster):
    here, there = cluster.hosts
    with server_on(there, "bench", *QUICK_BENCH) as address:
        assert address == f"{there.address}:18520"
        done = run("bench", f"--connect={there.address}", *QUICK_BENCH, launcher=here.launcher)
    assert "tcp (stream)" in done.stdout
