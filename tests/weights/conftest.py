"""Fixtures that make sources and sinks in the test's own process."""

import collections
import contextlib

import crossdock
import pytest
import torch
from crossdock.weights._fetch import Fetch
from harness.waiting import MAX_WAIT

from weights.model import Replica, Trainer

on_every_device = pytest.mark.parametrize(
    "device", [pytest.param(None, id="numpy"), "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
on_torch_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Ranks:
    """Gives each rank an endpoint of its own."""

    def __init__(self, stack):
        self._stack = stack
        self.options = {"listen": "127.0.0.1", "timeout": MAX_WAIT}

    def endpoint(self, name=None, **options):
        return self._stack.enter_context(crossdock.Endpoint(name, **self.options | options))

    def trainer(self, *arguments, name="trainer", **options):
        made = Trainer(self.endpoint(name), *arguments, **options)
        self._stack.enter_context(made.source)
        return made

    def replica(self, *arguments, name="replica", **options):
        made = Replica(self.endpoint(name), *arguments, **options)
        self._stack.enter_context(made.sink)
        return made


@pytest.fixture(autouse=True)
def one_thread():
    """torch's threads spin while they wait for each other, which on a busy machine takes seconds."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def ranks():
    with contextlib.ExitStack() as stack:
        yield Ranks(stack)


@pytest.fixture
def sent(monkeypatch):
    """Counts the bytes of values that the sinks of this process ask for, by the name of their owner."""
    counts, post = collections.defaultdict(list), Fetch._start_reads

    def counting(fetch, *arguments):
        post(fetch, *arguments)
        for owner, transfer in fetch._batches[-1].transfers.items():
            counts[owner.remote.peer.name].append(transfer.nbytes)

    monkeypatch.setattr(Fetch, "_start_reads", counting)
    return lambda name: sum(counts[name])


@pytest.fixture
def before_bucket(monkeypatch):
    """`before_bucket(n, action)` calls `action` once, when a sink is about to read its bucket `n`."""
    actions, post, ready = {}, Fetch._post, Fetch._ready

    def posting(fetch, store, first, stop):
        if action := actions.pop(first, None):
            action()
        post(fetch, store, first, stop)

    monkeypatch.setattr(Fetch, "_post", posting)
    monkeypatch.setattr(
        Fetch, "_ready", lambda fetch, store, posted: min(ready(fetch, store, posted), posted + 1)
    )
    return actions.__setitem__
