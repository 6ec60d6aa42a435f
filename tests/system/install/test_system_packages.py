"""The packages that `make` asks apt to install. The programs on the PATH are fakes that install nothing."""

import shutil
import subprocess

import pytest

from system.install.tools import ROOT

APT_CALLS = "update -qq\ninstall -y -qq --no-install-recommends {}\n"


@pytest.fixture
def machine(tmp_path):
    """Returns a function that makes a fake machine, which by default has all that the demo needs.

    Each keyword is a program and its shell script. None removes the program.
    """

    def make(**programs):
        (tmp_path / "Python.h").touch()
        (tmp_path / "asked").touch()
        (tmp_path / "sh").symlink_to(shutil.which("sh"))
        defaults = {
            "make": "",
            # The only headers that this compiler has are those of {fmt} and OpenSSL.
            "g++": '[ "$1" = --version ] || { read -r h; case $h in *fmt/*|*ssl/*) ;; *) false ;; esac; }',
            "python3": f"echo {tmp_path}",
            "id": "echo 1000",
        }
        for name, script in (defaults | {"apt-get": f'echo "$*" >>{tmp_path}/asked'} | programs).items():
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
    assert prepare(run, "build") == (0, "", APT_CALLS.format("python3-venv python3-dev libgtest-dev"))


@pytest.mark.parametrize(
    "programs", [{"sudo": '[ "$1" != -n ] && exec "$@"'}, {"su": 'exec sh "$@"'}], ids=["password", "no sudo"]
)
def test_without_root_one_command_is_named_and_does_it(machine, programs):
    run = machine(**programs)
    status, advice, apt_calls = prepare(run, "build")
    assert (status, apt_calls) == (1, "")
    (command,) = (line for line in advice.splitlines() if "apt-get" in line)
    assert run(shutil.which("sh"), "-c", command) == (0, "", APT_CALLS.format("libgtest-dev"))


def test_another_system_is_told_what_it_lacks(machine):
    status, advice, _ = prepare(machine(**{"apt-get": None}), "build")
    assert status == 0
    assert "libgtest-dev" in advice
