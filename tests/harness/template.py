"""Templates: processes that import the slow modules once, and then fork helpers.

A template never imports crossdock, so each helper loads the engine itself, as a new process does.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import mmap
import os
import select
import signal
import socket
import subprocess
import sys
import time

from harness.waiting import MAX_WAIT

PR_SET_CHILD_SUBREAPER = 36
PID_BYTES = 4
START_SECONDS = 4 * MAX_WAIT


def _adopt_orphans(adopt):
    return ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopt)) == 0


@functools.cache
def can_fork():
    """Some emulators, such as qemu-user, lack the call by which this process adopts a helper."""
    return _adopt_orphans(False)


class AdoptedChild:
    """The part of `subprocess.Popen` that `Process` uses."""

    def __init__(self, pid):
        self.pid = pid
        self._status = None

    def send_signal(self, number):
        if self._status is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout=None):
        began = time.monotonic()
        while self._status is None:
            ended, status = os.waitpid(self.pid, 0 if timeout is None else os.WNOHANG)
            if ended:
                self._status = os.waitstatus_to_exitcode(status)
            elif time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            else:
                time.sleep(0.005)
        return self._status


class Template:
    """One template, seen from the test."""

    def __init__(self, launcher, environment, modules):
        self._control, theirs = socket.socketpair()
        program = "from harness.template import main; main()"
        with theirs:
            self._child = subprocess.Popen(
                [*launcher, sys.executable, "-c", program, str(theirs.fileno()), *modules],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def fork(self, request_fd, reply_fd):
        """Returns a helper that is this process's child, and has its present standard output and error."""
        _adopt_orphans(True)
        try:
            socket.send_fds(self._control, [b"f"], [request_fd, reply_fd, 1, 2])
            answered = select.poll()
            answered.register(self._control, select.POLLIN)
            pid = self._control.recv(PID_BYTES) if answered.poll(1000 * START_SECONDS) else b""
            assert pid, f"the template {self._child.pid} made no helper"
        except BaseException:
            self.close()  # A late answer must not be taken for the next request's.
            raise
        finally:
            _adopt_orphans(False)
        return AdoptedChild(int.from_bytes(pid, "little"))

    @property
    def closed(self):
        return self._child.returncode is not None

    def close(self):
        self._child.kill()
        self._child.wait()
        self._control.close()


def _fork_orphan():
    """Returns True in a grandchild, once the test's process has adopted it, and False in the caller."""
    adopted, notice = os.pipe()
    if parent := os.fork():
        os.waitpid(parent, 0)
    elif os.fork():
        os._exit(0)
    os.close(notice)
    if not parent:
        os.read(adopted, 1)
    os.close(adopted)
    return not parent


def _serve(control):
    """Forks a helper for each request. It returns only in a helper, with that helper's descriptors."""
    while descriptors := socket.recv_fds(control, 1, 4)[1]:
        if _fork_orphan():
            control.sendall(os.getpid().to_bytes(PID_BYTES, "little"))
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def main():
    control_fd, *modules = sys.argv[1:]
    gc.disable()  # Collecting during the imports would take a fifth of their time.
    for module in modules:
        importlib.import_module(module)
    assert "crossdock" not in sys.modules
    gc.freeze()
    gc.enable()
    with contextlib.closing(socket.socket(fileno=int(control_fd))) as control:
        request_fd, reply_fd, *outputs = _serve(control)
    for standard, given in enumerate(outputs, 1):
        os.dup2(given, standard)
        os.close(given)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()

    from harness import helper

    sys.argv[1:] = map(str, [request_fd, reply_fd, 0])
    # An unused range of its own size keeps a helper's buffers from having the addresses of another's.
    with mmap.mmap(-1, (1 + os.getpid() % 61) << 21, mmap.MAP_PRIVATE, prot=0):
        helper.main()
