"""Two hosts with four equal-cost paths between them. The kernel hashes each TCP connection to one path."""

import contextlib
from pathlib import Path

from harness.network import Host

PATHS = range(4)
MEGABITS = 200


class EcmpRig:
    """`hosts` are two network namespaces with no route out. Each path carries MEGABITS a second each way."""

    def __init__(self, stack):
        first = stack.enter_context(contextlib.closing(Host("198.18.0.1")))
        second = stack.enter_context(contextlib.closing(Host("198.18.0.2", beside=first)))
        self.hosts = first, second
        for path in PATHS:
            ends = ("name", f"path{path}", "type", "veth", "peer", "name", f"path{path}")
            first.ip("link", "add", *ends, "netns", str(second.pid))
        for side, host in enumerate(self.hosts):
            host.ip("link", "set", "lo", "up")
            host.ip("address", "add", f"{host.address}/32", "dev", "lo")
            host.set_sysctl("net/ipv4/fib_multipath_hash_policy", 1)  # The hash includes the ports.
            host.set_sysctl("net/ipv4/conf/all/rp_filter", 0)
            hops = []
            for path in PATHS:
                host.set_sysctl(f"net/ipv4/conf/path{path}/rp_filter", 0)
                host.ip("address", "add", f"198.18.{path + 1}.{1 + side}/24", "dev", f"path{path}")
                host.ip("link", "set", f"path{path}", "up")
                hops += ["nexthop", "via", f"198.18.{path + 1}.{2 - side}"]
            host.ip("route", "add", self.hosts[1 - side].address, "src", host.address, *hops)
        for path in PATHS:
            self._set_rate(path, MEGABITS)

    def _set_rate(self, path, megabits):
        limit = ("tbf", "rate", f"{megabits}mbit", "burst", "256k", "latency", "20ms")
        for host in self.hosts:
            host.tc("qdisc", "replace", "dev", f"path{path}", "root", *limit)

    @contextlib.contextmanager
    def cut_to_a_tenth(self, path):
        self._set_rate(path, MEGABITS // 10)
        try:
            yield
        finally:
            self._set_rate(path, MEGABITS)

    def counter(self):
        """Returns a function that gives the bytes which each path has carried since this call."""
        before = self._carried()
        return lambda: [now - then for now, then in zip(self._carried(), before, strict=True)]

    def _carried(self):
        lines = Path(f"/proc/{self.hosts[0].pid}/net/dev").read_text().splitlines()[2:]
        columns = {name.strip(): rest.split() for name, rest in (line.split(":") for line in lines)}
        received, sent = 0, 8
        return [int(columns[f"path{path}"][received]) + int(columns[f"path{path}"][sent]) for path in PATHS]
