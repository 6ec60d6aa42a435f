"""The endpoints of one test, each in a process of its own, set up as a route says."""

import contextlib
from dataclasses import dataclass

import crossdock

from harness import helper, in_helper
from harness.memory import Memory
from harness.network import split_address
from harness.process import Handle, ProcessSpec
from harness.relay import Relay
from harness.routes import Network
from harness.waiting import MAX_WAIT


class Node(Handle):
    """An endpoint in a helper: its methods work as usual, beside these."""

    def __init__(self, process, name, memory, environment, options):
        endpoint = process.run(helper.make_endpoint, name, environment, **options)
        super().__init__(process, endpoint.reference)
        self.memory = memory
        self.run = process.run
        self.start = process.start

    def buffer(self, nbytes, contents=None, memory=None):
        """A `memory.Buffer`, zeroed by default. Its guard bytes are checked when the test ends."""
        return self.run(helper.make_buffer, self, memory or self.memory, nbytes, contents)

    def collect(self, count, prefix=b""):
        return self.run(in_helper.collect, self, count, prefix)

    def warnings(self):
        return self.run(helper.logged_warnings, self)


@dataclass
class Grant:
    """A buffer of the holder's, and one of the owner's that the holder has a ticket for."""

    holder: Node
    owner: Node
    local: Handle
    owned: Handle
    ticket: bytes
    remote: Handle

    def write(self, **options):
        return self.holder.write(self.local.span, self.remote, **options)

    def read(self, **options):
        return self.holder.read(self.remote, self.local.span, **options)

    def keep_writing(self):
        return self.holder.run(in_helper.Traffic, self.holder.write, self.local.span, self.remote)

    def keep_reading(self):
        return self.holder.run(in_helper.Traffic, self.holder.read, self.remote, self.local.span)


def grant(holder, owner, nbytes, *, local=None, owned=None, access="rw", freeze_owner=False):
    """With `freeze_owner` and endpoints that haven't met, no transfer can end until the owner thaws."""
    local_buffer, owned_buffer = holder.buffer(nbytes, local), owner.buffer(nbytes, owned)
    ticket = owner.export(owned_buffer.span, access)
    if freeze_owner:
        owner.process.freeze()
    return Grant(holder, owner, local_buffer, owned_buffer, ticket, holder.open(ticket))


def connect_peers(holder, owner):
    """Pairs two endpoints. Returns the owner as the holder's peer."""
    peer = holder.open(owner.export({})).peer
    holder.notify(peer, b"hello").wait()
    assert owner.collect(1, b"hello") == [b"hello"]
    return peer


def succeeds(transfer):
    transfer.process.run(crossdock.wait, [transfer])
    return transfer.error is None


class Cluster:
    def __init__(self, pool, route, hosts):
        self.route = route
        self.hosts = hosts
        # For tests that wait for a deadline: still long enough for all that must succeed around it.
        self.short_timeout = 3.0 if route.gpu else 1.0
        self._pool = pool
        self._processes = []
        self._relays = []
        pool.prepare(self._spec(route.local, 0), self._spec(route.remote, 1))

    def holder(self, name="prefill", **options):
        return self._node(name, 0, **{"memory": self.route.local, **options})

    def owner(self, name="decode", **options):
        return self._node(name, 1, **{"memory": self.route.remote, **options})

    def process(self, memory=Memory.HOST, side=0):
        self._processes.append(self._pool.take(self._spec(memory, side)))
        return self._processes[-1]

    def options(self, side=0):
        """The route's arguments for an Endpoint."""
        listen = self.hosts[side].address if self.hosts else self.route.network.value
        if self.route.network is Network.ISOLATED:
            listen = Network.IPV4.value
        return {"listen": listen, "transports": self.route.transports, "timeout": MAX_WAIT}

    def relayed_owner(self, holder):
        """Returns an owner that `holder` can reach only through a Relay, and that relay.

        A ticket carries the owner's address, so the owner listens on its own host's loopback and the relay
        takes the same address on the holder's host. A second relay makes the last hop.
        """
        assert self.route.network is Network.NAMESPACES
        owner = self.owner(listen="127.0.0.1")
        address = split_address(owner.address)
        last_hop = owner.run(Relay, (self.hosts[1].address, 0), address)
        relay = holder.run(Relay, address, last_hop.address)
        self._relays += [relay, last_hop]
        return owner, relay

    def _spec(self, memory, side):
        return ProcessSpec(
            torch=memory.on_device,
            expandable_segments=memory is Memory.TORCH_EXPANDABLE,
            launcher=self.hosts[side].launcher if self.hosts else (),
        )

    def _node(self, name, side, memory, process=None, environment=None, **options):
        environment = self.route.environment | self.route.sides[side] | (environment or {})
        return Node(
            process or self.process(memory, side), name, memory, environment, self.options(side) | options
        )

    def close(self):
        damage = []
        with contextlib.ExitStack() as stack:
            for process in reversed(self._processes):
                process.thaw()
                stack.callback(lambda process=process: damage.extend(self._pool.release(process)))
            for relay in self._relays:
                relay.close()
        assert not damage
