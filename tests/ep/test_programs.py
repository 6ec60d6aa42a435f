"""The example, the benchmark, and the kernels under compute-sanitizer."""

import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from cli import reports

from ep import deep_ep_rank, test_deep_ep_elastic, test_deep_ep_low_latency
from ep.member import Member, Spec

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CROSSDOCK_LISTEN": "127.0.0.1"}


def run(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", *arguments], capture_output=True, text=True, env=os.environ | ON_LOOPBACK
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def torchrun(example, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return run(
        "torch.distributed.run", *options, Path(__file__).parents[2] / "examples" / example, *arguments
    )


@pytest.mark.slow
def test_the_example_generates_the_tokens_of_the_whole_model():
    assert torchrun("split_experts.py", "--random-weights").count("the tokens equal") == 2


@pytest.mark.slow
def test_the_example_of_deep_eps_api_gets_its_sums():
    assert torchrun("deep_ep_layer.py").count("sums are right") == 2


@pytest.mark.slow
def test_bench_ep_counts_the_bytes_between_ranks(device):
    shape = ["--hidden=256", "--num-experts=2", "--top-k=2", "--decode-tokens=4", "--prefill-tokens=16"]
    report = json.loads(run("crossdock", "bench", "ep", "--json", f"--device={device}", *shape))
    assert not reports.BENCH_EP.missing_from(report)
    both_ways = 2 if device == "cpu" else 1
    assert report["results"][-1]["between_ranks_bytes"] == both_ways * 16 * 256 * 2
    assert report["proxy_commands_per_second"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.slow
def test_compute_sanitizer_finds_nothing(team, tmp_path, monkeypatch, tool):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not installed")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # so that each tensor has bounds of its own
    team.launcher = (
        sanitizer,
        f"--tool={tool}",
        "--kernel-name=kns=crossdock",
        "--report-api-errors=no",
        f"--log-file={tmp_path}/log-%p",
    )
    for nodes in (None, (0, 0, 1)):
        spec = replace(deep_ep_rank.SPEC, device="cuda", nodes=nodes, timeout=60)
        for scenario in (
            test_deep_ep_low_latency.low_latency_casts,
            test_deep_ep_low_latency.low_latency_round_trips,
            test_deep_ep_elastic.elastic_by_rank,
        ):
            team.play(spec, scenario)
    for options in (
        {"fp8": True, "align": 4},
        {"expand": False, "hidden": 7},
        {"nodes": (0, 0, 1), "hidden": 1040},
    ):
        team.form(Spec(ranks=3, device="cuda", max_sms=3, timeout=60, **options))
        team.run(Member.every_kind_of_round, 1)
    team.retire()
    logs = [log.read_text() for log in tmp_path.glob("log-*")]
    assert len(logs) == 3
    for log in logs:
        assert "SUMMARY: 0 " in log, log[:3000]
