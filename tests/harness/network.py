"""Two hosts on one machine: network namespaces with a veth pair between them and no route out."""

import contextlib
import os
import shutil
import subprocess

ADDRESSES = ("192.0.2.1", "192.0.2.2")
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


class Unavailable(Exception):
    pass


def _program(name):
    if found := shutil.which(name, path=SEARCH_PATH):
        return found
    raise Unavailable(f"`{name}` is not installed")


class Host:
    """A namespace. It lasts as long as its anchor process, which ends with the test run however that ends."""

    def __init__(self, address, beside=None):
        self.address = address
        unprivileged = os.geteuid() != 0
        command = [_program("unshare"), "--net"]
        if beside is not None:
            command = [*beside.launcher, *command]
        elif unprivileged:
            command += ["--user", "--map-root-user"]
        enter = _program("nsenter")
        self._anchor = subprocess.Popen(
            [*command, "sh", "-c", "echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (answer := self._anchor.stdout.readline().strip()) != "ready":
            self.close()
            raise Unavailable(answer)
        self.pid = self._anchor.pid
        as_user = ("--user", "--preserve-credentials") if unprivileged else ()
        self.launcher = (enter, f"--target={self.pid}", "--net", *as_user)

    def _run(self, program, *arguments):
        done = subprocess.run([*self.launcher, _program(program), *arguments], capture_output=True, text=True)
        if done.returncode != 0:
            raise Unavailable(done.stderr.strip())

    def ip(self, *arguments):
        self._run("ip", *arguments)

    @contextlib.contextmanager
    def throttled(self, device, rate):
        """Limits what leaves through the device."""
        self._run(
            "tc", "qdisc", "add", "dev", device, "root", "tbf", "rate", rate, "burst", "70k", "limit", "8m"
        )
        try:
            yield
        finally:
            self._run("tc", "qdisc", "delete", "dev", device, "root")

    @contextlib.contextmanager
    def unreachable(self):
        """Drops what comes, as a cut further away would: the sender's own link stays up."""
        self.ip("address", "delete", f"{self.address}/24", "dev", "wire")
        try:
            yield
        finally:
            self.ip("address", "add", f"{self.address}/24", "dev", "wire")

    def set_link(self, state):
        self.ip("link", "set", "wire", state)

    def close(self):
        self._anchor.kill()
        self._anchor.communicate()


def joined_hosts(stack):
    """Returns two hosts, which `stack` closes."""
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
