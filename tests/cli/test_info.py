"""`crossdock info`, and the options that describe the command itself."""

import json

import crossdock
import pytest
from crossdock.cli import app
from typer.testing import CliRunner

from cli.running import run


def test_info_says_why_a_backend_is_usable_or_not():
    report = json.loads(run("info", "--json").stdout)
    usable = {row["name"]: row["usable"] for row in report["transports"] if row["detail"]}
    assert list(usable) == ["cuda_ipc", "shm", "rdma", "libfabric", "ucx", "nccl", "tcp"]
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
    ("arguments", "words"),
    [(["--version"], f"crossdock {crossdock.__version__}\n"), (["nixl", "-h"], "uninstall")],
)
def test_the_usual_options_for_the_version_and_for_help_work(arguments, words):
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, words in result.output) == (0, True)
