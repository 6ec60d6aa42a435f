"""Starts the driver's ranks in helper processes, and carries their handles as NCCL's bootstrap would."""

from pathlib import Path

import crossdock
from harness.process import ProcessSpec
from harness.waiting import MAX_WAIT

from integrations.nccl.driver import Protocol, Rank

PLUGIN = str(Path(crossdock.cmake_prefix(), "libnccl-net-crossdock.so").resolve())


def start_rank(stack, pool, host=None, **environment):
    """`stack` kills the process, since the plugin's endpoint lasts as long as that."""
    process = pool.take(ProcessSpec(launcher=host.launcher if host else ()))
    stack.callback(process.kill)
    defaults = {
        "CROSSDOCK_LISTEN": host.address if host else "127.0.0.1",
        "CROSSDOCK_TIMEOUT": str(MAX_WAIT),
        "CROSSDOCK_TRANSPORTS": "tcp",
    }
    return process.run(Rank, PLUGIN, defaults | environment)


def together(*calls):
    """Each call is a rank's method and its arguments, for a process of its own. Returns the results."""
    for method, *arguments in calls:
        method.process.send(method, *arguments)
    return [method.process.receive() for method, *_ in calls]


def connect(source, target, count=1, protocols=(Protocol.SIMPLE,)):
    """Returns the senders and the receivers of that many connections."""
    senders, _ = source.set_up(target.listen(count), protocols)
    return senders, target.set_up([], protocols)[1]


def ring(ranks, channels, protocols=(Protocol.SIMPLE,)):
    """Connects each rank to the next. Returns each rank's ends."""
    handles = [rank.listen(channels) for rank in ranks]
    following = handles[1:] + handles[:1]
    made = together(*((rank.set_up, each, protocols) for rank, each in zip(ranks, following, strict=True)))
    return [senders + receivers for senders, receivers in made]


def exchange(ranks, ends, sizes, protocol=Protocol.SIMPLE):
    together(*((rank.progress, own, protocol, sizes) for rank, own in zip(ranks, ends, strict=True)))
