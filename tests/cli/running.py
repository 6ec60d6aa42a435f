"""Runs the `crossdock` command in a process of its own."""

import contextlib
import json
import subprocess
import sys

from harness.waiting import MAX_WAIT

COMMAND = [sys.executable, "-m", "crossdock"]
QUICK_BENCH = ["--pool-mib=8", "--seconds=0"]


def run(*arguments, status=0, launcher=()):
    done = subprocess.run([*launcher, *COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


@contextlib.contextmanager
def server_on(host, *arguments):
    """Yields the address at which `bench` or `check` listens. The server must exit cleanly after one run."""
    command = [*host.launcher, *COMMAND, *arguments, "--json", "--listen=0.0.0.0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["listening"]
            assert server.wait(MAX_WAIT) == 0
        finally:
            server.kill()
