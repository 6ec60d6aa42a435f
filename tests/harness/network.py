"""Network namespaces that act as hosts. A veth pair named `wire` joins two, and neither has a route out."""

import contextlib
import os
import shutil
import subprocess

ADDRESSES = ("192.0.2.1", "192.0.2.2")
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


class Unavailable(Exception):
    pass


def program(name):
    if found := shutil.which(name, path=SEARCH_PATH):
        return found
    raise Unavailable(f"`{name}` is not installed")


class Host:
    """One namespace. Put `launcher` before a command to run the command there.

    An idle process keeps the namespace alive. That process reads a pipe, so it ends even if the test run is
    killed.
    """

    def __init__(self, address, beside=None):
        self.address = address
        unprivileged = os.geteuid() != 0
        command = [program("unshare"), "--net"]
        if beside is not None:
            command = [*beside.launcher, *command]
        elif unprivileged:
            command += ["--user", "--map-root-user"]
        enter = program("nsenter")
        self._sleeper = subprocess.Popen(
            [*command, "sh", "-c", "echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (answer := self._sleeper.stdout.readline().strip()) != "ready":
            self.close()
            raise Unavailable(answer)
        self.pid = self._sleeper.pid
        as_user = ("--user", "--preserve-credentials") if unprivileged else ()
        self.launcher = (enter, f"--target={self.pid}", "--net", *as_user)

    def _run(self, name, *arguments):
        done = subprocess.run([*self.launcher, program(name), *arguments], capture_output=True, text=True)
        if done.returncode != 0:
            raise Unavailable(done.stderr.strip())

    def ip(self, *arguments):
        self._run("ip", *arguments)

    def tc(self, *arguments):
        self._run("tc", *arguments)

    def set_sysctl(self, name, value):
        self._run("sh", "-c", f"echo {value} > /proc/sys/{name}")

    @contextlib.contextmanager
    def throttled(self, device, rate):
        """Limits the rate at which packets leave through the device."""
        self.tc("qdisc", "add", "dev", device, "root", "tbf", "rate", rate, "burst", "70k", "limit", "8m")
        try:
            yield
        finally:
            self.tc("qdisc", "delete", "dev", device, "root")

    @contextlib.contextmanager
    def unreachable(self):
        """Drops incoming packets. The sender's own link stays up, as with a cut elsewhere in the network."""
        self.ip("address", "delete", f"{self.address}/24", "dev", "wire")
        try:
            yield
        finally:
            self.ip("address", "add", f"{self.address}/24", "dev", "wire")

    def set_link(self, state):
        self.ip("link", "set", "wire", state)

    def close(self):
        self._sleeper.kill()
        self._sleeper.communicate()


def connected_hosts(stack):
    """Returns two hosts that can reach each other. `stack` closes them."""
    first = Host(ADDRESSES[0])
    stack.callback(first.close)
    second = Host(ADDRESSES[1], beside=first)
    stack.callback(second.close)
    first.ip("link", "add", "name", "wire", "type", "veth", "peer", "name", "wire", "netns", str(second.pid))
    for host in (first, second):
        host.ip("address", "add", f"{host.address}/24", "dev", "wire")
        host.ip("link", "set", "lo", "up")
        host.set_link("up")
    return first, second


def split_address(address):
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
