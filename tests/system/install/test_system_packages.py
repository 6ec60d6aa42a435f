"""What `make` asks of apt. The programs on the PATH are stand-ins, so nothing is installed."""

import shutil
import subprocess

import pytest

from system.install.tools import ROOT

ASKED = "update -qq\ninstall -y -qq --no-install-recommends {}\n"


@pytest.fixture
def machine(tmp_path):
    """Makes one that has all that the demo needs, and these programs, each given by its script."""

    def make(**programs):
        (tmp_path / "Python.h").touch()
        (tmp_path / "asked").touch()
        (tmp_path / "sh").symlink_to(shutil.which("sh"))
        usual = {"make": "", "g++": '[ "$1" = --version ]', "python3": f"echo {tmp_path}", "id": "echo 1000"}
        for name, script in (usual | {"apt-get": f'echo "$*" >>{tmp_path}/asked'} | programs).items():
            if script is not None:
                (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
                (tmp_path / name).chmod(0o755)

        def run(*command):
            done = subprocess.run(command, env={"PATH": tmp_path}, capture_output=True, text=True)
            return done.returncode, done.stderr, (tmp_path / "asked").read_text()

        return run

    return make


def prepare(run, target):
    return run(shutil.which("bash"), ROOT / "requirements/system-packages", target)


def test_nothing_is_asked_when_all_is_there(machine):
    assert prepare(machine(id="echo 0"), "demo") == (0, "", "")


@pytest.mark.parametrize("programs", [{"id": "echo 0"}, {"sudo": 'shift; exec "$@"'}], ids=["root", "sudo"])
def test_only_what_is_missing_is_installed(machine, programs):
    run = machine(python3=None, **programs)
    assert prepare(run, "build") == (0, "", ASKED.format("python3-venv python3-dev libgtest-dev"))


@pytest.mark.parametrize(
    "programs", [{"sudo": '[ "$1" != -n ] && exec "$@"'}, {"su": 'exec sh "$@"'}], ids=["password", "no sudo"]
)
def test_without_root_one_command_is_named_and_does_it(machine, programs):
    run = machine(**programs)
    status, advice, asked = prepare(run, "build")
    assert (status, asked) == (1, "")
    (command,) = (line for line in advice.splitlines() if "apt-get" in line)
    assert run(shutil.which("sh"), "-c", command) == (0, "", ASKED.format("libgtest-dev"))


def test_another_system_is_told_what_it_lacks(machine):
    status, advice, _ = prepare(machine(**{"apt-get": None}), "build")
    assert status == 0
    assert "libgtest-dev" in advice
