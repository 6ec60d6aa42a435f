import json
import subprocess
import sys
from pathlib import Path

import crossdock
import pytest
from harness.routes import NCCL, RDMA, TCP_NAMESPACES, UCX, on_route, on_routes

from cli import reports

COMMAND = [sys.executable, "-m", "crossdock"]
QUICK = ["--pool-mib=8", "--seconds=0"]


def run(*arguments, status=0, launcher=()):
    done = subprocess.run([*launcher, *COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def test_info_says_why_a_backend_is_usable_or_not():
    report = json.loads(run("info", "--json").stdout)
    usable = {row["name"]: row["usable"] for row in report["transports"] if row["detail"]}
    assert list(usable) == ["cuda_ipc", "shm", "rdma", "ucx", "nccl", "tcp"]
    assert usable["shm"] is usable["tcp"] is True
    assert usable["cuda_ipc"] == bool(report["gpus"])
    assert usable["rdma"] == any(port["usable"] for port in report["rdma_ports"])
    assert report["version"] == crossdock.__version__


@pytest.mark.parametrize("columns", [40, 80])
def test_info_never_splits_a_name(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    found, words = crossdock.info(), set(run("info").stdout.split())
    assert words >= {row["variable"] for row in found["settings"]} | set(found["limits"])
    assert words >= {word for row in found["settings"] for word in row["help"].split()}


@pytest.mark.parametrize(
    ("options", "way"),
    [
        ([], ("shm", "mapped")),
        (["--transport=tcp", "--ordinary"], ("tcp", "stream")),
        pytest.param(["--device=cuda:0"], ("cuda_ipc", "kernel"), marks=pytest.mark.gpu),
    ],
)
def test_bench_measures_between_two_local_processes(options, way):
    report = json.loads(run("bench", "--json", *QUICK, *options).stdout)
    assert not reports.BENCH.missing_from(report)
    results = report["results"]
    assert [(row["operation"], row["block_size"]) for row in results[::2]] == [
        ("write", 1 << n) for n in (3, 12, 15, 22)
    ]
    assert {(row["transport"], row["path"]) for row in results} == {way}


@on_route(TCP_NAMESPACES)
def test_bench_measures_between_two_hosts(cluster):
    here, there = cluster.hosts
    command = [*there.launcher, *COMMAND, "bench", "--json", "--listen=0.0.0.0", *QUICK]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            address = json.loads(server.stdout.readline())["listening"]
            assert address == f"{there.address}:18520"
            assert (
                "tcp (stream)"
                in run("bench", f"--connect={there.address}", *QUICK, launcher=here.launcher).stdout
            )
            assert server.wait(20) == 0
        finally:
            server.kill()


def verdicts_of(done):
    report = json.loads(done.stdout)
    assert not reports.CHECK.missing_from(report)
    return {(row["transport"], row["device"]): row["verdict"] for row in report["results"]}


@on_route(TCP_NAMESPACES)
def test_check_tries_every_transport_between_two_hosts(cluster):
    here, there = cluster.hosts
    options = ["--json", "--pool-mib=2", "--device=cpu"]
    for wanted, status in (([], 0), (["--transport=tcp", "--transport=shm"], 1)):
        command = [*there.launcher, *COMMAND, "check", "--listen=0.0.0.0", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                address = json.loads(server.stdout.readline())["listening"]
                done = run(
                    "check", f"--connect={address}", *options, *wanted, status=status, launcher=here.launcher
                )
                assert server.wait(20) == 0
            finally:
                server.kill()
        verdicts = verdicts_of(done)
        assert (verdicts["shm", "cpu"], verdicts["tcp", "cpu"]) == ("unavailable", "ok")


@on_routes(lambda route: route in (RDMA, UCX, NCCL))
def test_check_passes_on_each_fabric(route, hosts, monkeypatch):
    for name, value in route.environment.items():
        monkeypatch.setenv(name, value)
    done = run(
        "check",
        "--json",
        "--pool-mib=2",
        f"--transport={route.transport}",
        launcher=hosts[0].launcher if route is UCX else (),
    )
    assert set(verdicts_of(done).values()) == {"ok"}


def test_the_check_would_notice_bytes_that_did_not_land(endpoint):
    from crossdock.cli.check.verification import ScratchBuffer, digest, verify_transport

    ours, theirs = (ScratchBuffer(endpoint, 1 << 20, "cpu") for _ in range(2))

    def refill_remote(seed):
        before = theirs.load().copy()
        before[-1] ^= 1
        theirs.fill(seed)
        return digest(before)

    outcome = verify_transport("tcp", "127.0.0.1", ours, endpoint.export(theirs.region), refill_remote)
    assert outcome.verdict == "failed"
    assert "wrong bytes after a write" in outcome.detail


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bench", "--transport=[red]pigeon"], "'[red]pigeon'"),
        (["bench", "--block-size=8000000", *QUICK], "half of the pool"),
        (["bench", "--ordinary", f"--pool-mib={1 << 40}"], "out of memory"),
    ],
)
def test_a_failure_is_one_line_that_names_its_cause(arguments, words):
    (line,) = run(*arguments, status=1).stderr.splitlines()
    assert words in line


def test_a_failure_of_the_second_process_is_told_by_the_first(capfd):
    from crossdock.cli.bootstrap import connect_to_server

    with (
        pytest.raises(crossdock.Error, match="the second process failed: out of memory"),
        connect_to_server("bench", None, ["--ordinary", f"--pool-mib={1 << 40}"]),
    ):
        pass
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("option", ["--json", "--device=cpu"])
def test_an_option_before_a_subcommand_is_refused(option):
    assert f"{option.partition('=')[0]} is before `ep`" in run("bench", option, "ep", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "module", "extra"),
    [
        (["bench", "ep"], "torch", "torch"),
        *((["demo", "--random-weights"], module, "demo") for module in ("torch", "transformers", "zmq")),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(arguments, module, extra):
    program = f"import sys; sys.modules[{module!r}] = None; from crossdock.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert f"needs the module {module}: run `pip install '.[{extra}]'`" in line


def test_the_example_runs():
    example = Path(__file__).parents[2] / "examples" / "kv_blocks.py"
    assert "request-7 from prefill: blocks [7, 3, 40]" in subprocess.check_output(
        [sys.executable, example], text=True
    )
