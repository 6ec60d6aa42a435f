"""The endpoints of one test. Each runs in a helper process, and is configured by the test's route."""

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


class HelperEndpoint(Handle):
    """An endpoint in a helper process. It has all of `Endpoint`'s methods, and those below."""

    def __init__(self, process, name, memory, environment, options):
        endpoint = process.run(helper.make_endpoint, name, environment, **options)
        super().__init__(process, endpoint.reference)
        self.memory = memory
        self.run = process.run
        self.start = process.start

    def buffer(self, nbytes, contents=None, memory=None):
        """Makes a `memory.Buffer`, zeroed by default. Its guard bytes are checked when the test ends."""
        return self.run(helper.make_buffer, self, memory or self.memory, nbytes, contents)

    def collect(self, count, prefix=b""):
        return self.run(in_helper.collect, self, count, prefix)

    def warnings(self):
        return self.run(helper.logged_warnings, self)


@dataclass
class Grant:
    """Two buffers: `local` is the holder's, and `owned` is the owner's.

    The owner has exported `owned` as `ticket`, and the holder has opened the ticket as `remote`.
    """

    holder: HelperEndpoint
    owner: HelperEndpoint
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
    """Makes a Grant whose buffers start with the contents `local` and `owned`.

    `freeze_owner` freezes the owner before the ticket is opened. If the endpoints have not connected before,
    no transfer can then end until the owner is thawed.
    """
    local_buffer, owned_buffer = holder.buffer(nbytes, local), owner.buffer(nbytes, owned)
    ticket = owner.export(owned_buffer.span, access)
    if freeze_owner:
        owner.process.freeze()
    return Grant(holder, owner, local_buffer, owned_buffer, ticket, holder.open(ticket))


def connect_peers(holder, owner):
    """Connects two endpoints, and returns the holder's `Peer` for the owner."""
    peer = holder.open(owner.export({})).peer
    holder.notify(peer, b"hello").wait()
    assert owner.collect(1, b"hello") == [b"hello"]
    return peer


def succeeds(transfer):
    transfer.process.run(crossdock.wait, [transfer])
    return transfer.error is None


class Cluster:
    """Makes a test's endpoints. Closing it checks their guard bytes, and returns their processes."""

    def __init__(self, pool, route, hosts):
        self.route = route
        self.hosts = hosts
        # The timeout for tests that wait for it to expire. Their other transfers must still finish within it.
        self.short_timeout = 3.0 if route.gpu else 1.0
        self._pool = pool
        self._processes = []
        self._relays = []
        pool.prepare(self._spec(route.local, 0), self._spec(route.remote, 1))

    def holder(self, name="prefill", **options):
        return self._endpoint(name, 0, **{"memory": self.route.local, **options})

    def owner(self, name="decode", **options):
        return self._endpoint(name, 1, **{"memory": self.route.remote, **options})

    def process(self, memory=Memory.HOST, side=0):
        self._processes.append(self._pool.take(self._spec(memory, side)))
        return self._processes[-1]

    def options(self, side=0):
        """Returns the route's arguments for an Endpoint. Side 0 is the holder, and side 1 is the owner."""
        listen = self.hosts[side].address if self.hosts else self.route.network.value
        if self.route.network is Network.ISOLATED:
            listen = Network.IPV4.value
        return {"listen": listen, "transports": self.route.transports, "timeout": MAX_WAIT}

    def relayed_owner(self, holder, **options):
        """Returns an owner that `holder` can reach only through a Relay, and that relay.

        The holder connects to the address in the ticket. So the owner listens on its own host's loopback, and
        the relay takes the same address on the holder's host. A second relay forwards to the owner.
        """
        assert self.route.network is Network.NAMESPACES
        owner = self.owner(listen="127.0.0.1", **options)
        address = split_address(owner.address)
        last_hop = owner.run(Relay, (self.hosts[1].address, 0), address)
        relay = holder.run(Relay, address, last_hop.address)
        self._relays += [relay, last_hop]
        return owner, relay

    def _spec(self, memory, side):
        return ProcessSpec(
            torch=memory.on_device,
            expandable_segments=memory is Memory.TORCH_EXPANDABLE,
            launcher=(self.hosts[side].launcher if self.hosts else ()) + self.route.launcher,
        )

    def _endpoint(self, name, side, memory, process=None, environment=None, **options):
        environment = self.route.environment | self.route.side_environments[side] | (environment or {})
        return HelperEndpoint(
            process or self.process(memory, side), name, memory, environment, self.options(side) | options
        )

    def close(self):
        guard_damage = []
        with contextlib.ExitStack() as stack:
            for process in reversed(self._processes):
                process.thaw()
                stack.callback(lambda process=process: guard_damage.extend(self._pool.release(process)))
            for relay in self._relays:
                relay.close()
        assert not guard_damage
