"""The example, the benchmark, and the kernels under compute-sanitizer."""

import json
import shutil
from dataclasses import replace

import pytest
from cli import reports
from deep_ep_api import test_elastic, test_low_latency
from deep_ep_api.member import SPEC

from ep.member import Member, Spec
from ep.programs import run, torchrun


@pytest.mark.slow
def test_the_example_generates_the_tokens_of_the_whole_model():
    assert torchrun("split_experts.py", "--random-weights").count("the tokens equal") == 2


@pytest.mark.slow
def test_bench_ep_counts_the_bytes_between_ranks_and_between_nodes(device):
    shape = ["--hidden=256", "--num-experts=2", "--top-k=2", "--decode-tokens=4", "--prefill-tokens=16"]
    options = ["--json", f"--device={device}", "--ranks-per-node=1"]
    report = json.loads(run("crossdock", "bench", "ep", *options, *shape))
    assert not reports.BENCH_EP.missing_from(report)
    both_ways = 2 if device == "cpu" else 1
    last = report["results"][-1]
    assert last["between_ranks_bytes"] == both_ways * 16 * 256 * 2
    assert 1 < last["between_nodes_bytes"] / last["between_ranks_bytes"] < 1.1
    assert (last["nodes"], last["between_nodes_messages"], last["one_way_trips"]) == (2, both_ways, both_ways)
    assert report["proxy_commands_per_second"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.slow
def test_compute_sanitizer_finds_nothing(job, tmp_path, monkeypatch, tool):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not installed")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # Each tensor then has bounds of its own.
    job.launcher = (
        sanitizer,
        f"--tool={tool}",
        "--kernel-name=kns=crossdock",
        "--report-api-errors=no",
        f"--log-file={tmp_path}/log-%p",
    )
    # DeepEP's modes reach options of the kernels that an ExpertGroup does not.
    for nodes in (None, (0, 0, 1)):
        spec = replace(SPEC, device="cuda", nodes=nodes, timeout=60)
        for rank_program in (
            test_low_latency.low_latency_casts,
            test_low_latency.low_latency_round_trips,
            test_elastic.elastic_by_rank,
        ):
            job.run_program(spec, rank_program)
    for options in (
        {"fp8": True, "align": 4},
        {"expand": False, "hidden": 7},
        {"nodes": (0, 0, 1), "hidden": 1040},
    ):
        job.start(Spec(ranks=3, device="cuda", max_sms=3, timeout=60, **options))
        job.run(Member.every_kind_of_round, 1)
    job.exit()
    logs = [log.read_text() for log in tmp_path.glob("log-*")]
    assert len(logs) == 3
    for log in logs:
        assert "SUMMARY: 0 " in log, log[:3000]
