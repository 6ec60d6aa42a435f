import contextlib
import itertools
import sys

import pytest
from harness.process import Pool, ProcessSpec

from ep.member import Member


def leave(member):
    member.group._rank.leave()


def close(member):
    member.group.close()


class Team:
    """The ranks of one test."""

    def __init__(self, pool, folder):
        self._pool = pool
        self._stores = (str(folder / f"store-{number}") for number in itertools.count())
        self.processes = []
        self.members = []
        self.launcher = ()

    def new_store(self):
        return next(self._stores)

    def new_process(self, spec):
        return self._pool.take(ProcessSpec(torch=spec.device == "cuda", launcher=self.launcher))

    def form(self, spec, overrides=None):
        """`overrides` has other arguments for some ranks. Returns each rank's Member, or its error."""
        self.disband()
        self.processes = [self.new_process(spec) for _ in range(spec.ranks)]
        store = self.new_store()
        for rank, process in enumerate(self.processes):
            process.send(Member, rank, spec, store, **(overrides or {}).get(rank, {}))
        outcomes = [self.outcome(process) for process in self.processes]
        self.members = [outcome for outcome in outcomes if not isinstance(outcome, Exception)]
        return outcomes if overrides else self._checked(outcomes)

    @staticmethod
    def outcome(process):
        try:
            return process.receive()
        except Exception as error:
            return error

    @staticmethod
    def _checked(outcomes):
        # One rank's error causes others. All are shown, and a wrong result is the one that is raised.
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, Exception):
                print(f"Rank {rank}: {outcome.__cause__ or repr(outcome)}")
        for error in sorted(outcomes, key=lambda outcome: not isinstance(outcome, AssertionError)):
            if isinstance(error, Exception):
                raise error
        return outcomes

    def attempt(self, function, *args, ranks=None, each=None, **options):
        """Calls `function(member, ...)` on all ranks at once; `each` has more options. Returns errors."""
        ranks = range(len(self.members)) if ranks is None else ranks
        for rank in ranks:
            self.processes[rank].send(
                function, self.members[rank], *args, **options | (each or {}).get(rank, {})
            )
        return [self.outcome(self.processes[rank]) for rank in ranks]

    def run(self, function, *args, **options):
        return self._checked(self.attempt(function, *args, **options))

    def play(self, spec, scenario, **options):
        """Calls `scenario(rank, spec, store, ...)` in as many processes as there are ranks."""
        self.disband()
        self.processes, store = [self.new_process(spec) for _ in range(spec.ranks)], self.new_store()
        for rank, process in enumerate(self.processes):
            process.send(scenario, rank, spec, store, **options)
        return self._checked([self.outcome(process) for process in self.processes])

    def retire(self):
        """Lets the processes exit by themselves."""
        for step in (leave, close):
            self.run(step)
        for process in self.processes:
            process.send(sys.exit)
            assert process.exit_status() == 0

    def disband(self):
        for process in self.processes:
            process.thaw()
        living = [rank for rank in range(len(self.members)) if self.processes[rank].reusable]
        try:
            for step in (leave, close):
                self.run(step, ranks=living)
        finally:
            for process in self.processes:
                self._pool.release(process)
            self.processes, self.members = [], []


@pytest.fixture(scope="package")
def ranks_pool():
    """Its own, since these processes load torch."""
    with contextlib.closing(Pool()) as processes:
        yield processes


@pytest.fixture
def team(ranks_pool, tmp_path):
    made = Team(ranks_pool, tmp_path)
    yield made
    made.disband()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
