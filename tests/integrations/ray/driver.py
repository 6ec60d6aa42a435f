"""The code that runs inside the network namespace: the cluster's driver, and its actors."""

import contextlib
import fcntl
import gc
import os
import secrets
import signal
import socket
import struct
import traceback
from pathlib import Path

import crossdock.ray
import ray
import torch
from harness.waiting import eventually

SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1

# Functions that run in an actor keep their state here between calls.
actor_state = {}


@ray.remote(num_cpus=0)
class Actor:
    def call(self, function, *arguments):
        return function(*arguments)

    @ray.method(tensor_transport="crossdock")
    def send(self, function, *arguments):
        return function(*arguments)


class Actors:
    """Starts the cluster and its actors. One test kills the actor `to_kill`."""

    def __init__(self, scratch):
        bring_up_loopback()
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        # Without a token, Ray writes one to the home folder.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
        # Every actor sees the GPU, if there is one.
        os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
        # A busy machine must not make an actor's read time out.
        os.environ["CROSSDOCK_TIMEOUT"] = "60"
        ray.init(
            "local",
            num_cpus=3,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _temp_dir=scratch,
        )
        os.environ["CROSSDOCK_TIMEOUT"] = "3"
        self.source, self.reader, self.to_kill = everyone = [Actor.remote() for _ in range(3)]
        ray.get([actor.call.remote(os.getpid) for actor in everyone])
        gc.freeze()  # Keep each test's garbage collection from walking the imported modules.


def bring_up_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must have no route out"
    with socket.socket() as any_socket:
        request = struct.Struct("16sH22x")
        _, flags = request.unpack(fcntl.ioctl(any_socket, SIOCGIFFLAGS, request.pack(b"lo", 0)))
        if not flags & IFF_UP:
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, request.pack(b"lo", flags | IFF_UP))


def stop():
    ray.shutdown()


def attempt(test, /, **arguments):
    """Runs a test, and returns any failure as text, because not all of pytest's and Ray's errors pickle."""
    try:
        test(**arguments)
    except BaseException:
        return traceback.format_exc()
    finally:
        gc.collect()  # A caught error's frames hold Ray references, which the next test may count.
    return None


def on(actor, function, *arguments):
    """Calls a function in an actor, or in the driver if `actor` is None."""
    return function(*arguments) if actor is None else ray.get(actor.call.remote(function, *arguments))


def stats():
    return crossdock.ray.endpoint().stats()


def traffic():
    now = stats()
    return now["transfers"]["succeeded"], sum(each["bytes_read"] for each in now["transports"].values())


@contextlib.contextmanager
def expect_reads(actor, nbytes, transfers=1):
    """Checks that the actor reads exactly so many bytes, in so many transfers, inside the block."""
    before = on(actor, traffic)
    yield
    moved = tuple(new - old for new, old in zip(on(actor, traffic), before, strict=True))
    assert moved == (transfers, nbytes), f"{moved} transfers and bytes, not {(transfers, nbytes)}"


@contextlib.contextmanager
def frozen(actor):
    pid = on(actor, os.getpid)
    os.kill(pid, signal.SIGSTOP)
    try:
        threads = Path(f"/proc/{pid}/task")
        assert eventually(lambda: all("\nState:\tT" in path.read_text() for path in threads.glob("*/status")))
        yield pid
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def noise(count, seed=0, device="cpu"):
    return torch.rand(count, generator=torch.Generator().manual_seed(seed)).to(device)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def check(found, make, *arguments):
    assert_same(found, make(*arguments))
