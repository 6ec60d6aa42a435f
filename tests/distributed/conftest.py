"""Fixtures that run each rank of a test in a process of its own."""

import contextlib
import itertools

import pytest
from harness.process import Pool, ProcessSpec

from distributed import rank


class World:
    """The processes of one test's ranks. Their default process group uses the crossdock backend."""

    def __init__(self, pool, folder):
        self._pool = pool
        self._stores = (str(folder / f"store-{number}") for number in itertools.count())
        self.processes = []

    def form(self, size=3, device="cpu", transports=""):
        if not self.processes:
            self.processes = [self._pool.take(ProcessSpec(torch=device == "cuda")) for _ in range(size)]
            self.run(rank.leave)  # A new process loads torch now, and not while the others wait for it.
        store = next(self._stores)
        for index, process in enumerate(self.processes):
            process.send(rank.join, store, index, size, transports)
        self._checked([self.outcome(process) for process in self.processes])
        return self

    @staticmethod
    def outcome(process):
        try:
            return process.receive()
        except (Exception, KeyboardInterrupt) as error:
            return error

    @staticmethod
    def _checked(outcomes):
        # A wrong result is more telling than the errors that it causes on other ranks.
        for error in sorted(outcomes, key=lambda outcome: not isinstance(outcome, AssertionError)):
            if isinstance(error, Exception):
                raise error
        return outcomes

    def attempt(self, function, *args, ranks=None):
        """Calls a function on the ranks at the same time. Returns each rank's result or error."""
        chosen = self.processes if ranks is None else [self.processes[index] for index in ranks]
        for process in chosen:
            process.send(function, *args)
        return [self.outcome(process) for process in chosen]

    def run(self, function, *args, ranks=None):
        return self._checked(self.attempt(function, *args, ranks=ranks))

    def close(self):
        try:
            self.run(rank.leave, ranks=[index for index, each in enumerate(self.processes) if each.reusable])
        finally:
            for process in self.processes:
                self._pool.release(process)


@pytest.fixture(scope="package")
def ranks_pool():
    """A pool apart from the other tests', because these processes load torch."""
    with contextlib.closing(Pool("torch", "torch._dynamo")) as processes:
        yield processes


@pytest.fixture
def world(ranks_pool, tmp_path):
    world = World(ranks_pool, tmp_path)
    yield world
    world.close()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
