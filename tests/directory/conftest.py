"""Fixtures that start directory servers, clients and workers, and stop them after the test."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile

import pytest
from crossdock.directory import Client, Server
from harness.waiting import MAX_WAIT

# Tests that wait for an entry to expire give the server this timeout.
SHORT_TIMEOUT = 0.8

COMMAND = [sys.executable, "-m", "crossdock", "directory"]
WORKER = """
import sys
from crossdock.directory import Client
address, name, manifest = sys.argv[1:]
with Client(address, timeout=20) as directory:
    directory.register(name, role="decode", manifest=manifest.encode())
    print("registered", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def key_file(tmp_path, monkeypatch):
    """Gives the test a home directory of its own, and returns the default key file's path in it."""
    for variable in ("HOME", "TMPDIR"):
        (tmp_path / variable).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path / "HOME" / ".crossdock" / "directory.key"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made


@pytest.fixture
def serve(stack):
    return lambda *listen, **options: stack.enter_context(Server(*listen, **options))


@pytest.fixture
def connect(stack):
    return lambda address, **options: stack.enter_context(Client(address, **{"timeout": MAX_WAIT} | options))


@pytest.fixture
def spawn(stack):
    def start(*command):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(process.kill)
        return process

    return start


@pytest.fixture
def server_process(spawn):
    def start(*options):
        process = spawn(*COMMAND, "--json", "--listen=127.0.0.1:0", *options)
        process.address = json.loads(process.stdout.readline())["listening"]
        return process

    return start


@pytest.fixture
def worker_process(spawn):
    def start(address, name, manifest=""):
        process = spawn(sys.executable, "-c", WORKER, address, name, manifest)
        assert process.stdout.readline() == "registered\n", process.stderr.read()
        return process

    return start


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)


def changes_of(watch, timeout=MAX_WAIT):
    """Returns the next changes of a watch, as "+name" for a join and "-name" for a departure."""
    return [("+" if change.joined else "-") + change.entry.name for change in watch.changes(timeout)]


def names(entries):
    return [entry.name for entry in entries]
