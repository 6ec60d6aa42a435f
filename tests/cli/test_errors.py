"""How the commands report bad options, failures and missing packages."""

import subprocess
import sys

import crossdock
import pytest
from crossdock.cli import app
from crossdock.cli.bootstrap import connect_to_server
from typer.testing import CliRunner

from cli.running import QUICK_BENCH, run


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bench", "--transport=[red]pigeon"], "'[red]pigeon'"),
        (["check", "--transport=all"], "'all' is not one of"),
        (["bench", "--block-size=8000000", *QUICK_BENCH], "half of the pool"),
        (["bench", "--ordinary", f"--pool-mib={1 << 40}"], "out of memory"),
    ],
)
def test_a_failure_is_one_line_that_names_its_cause(arguments, words):
    (line,) = run(*arguments, status=1).stderr.splitlines()
    assert words in line


def test_the_client_reports_why_its_local_server_failed(capfd):
    with (
        pytest.raises(crossdock.Error, match="the second process failed: out of memory"),
        connect_to_server("bench", None, ["--ordinary", f"--pool-mib={1 << 40}"]),
    ):
        pass
    assert capfd.readouterr().err == ""


def test_a_report_that_cannot_be_written_is_refused_before_the_check(tmp_path):
    result = CliRunner().invoke(app, ["check", f"--report={tmp_path / 'absent/report.json'}"])
    assert (result.exit_code, "cannot write" in result.output) == (2, True)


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
