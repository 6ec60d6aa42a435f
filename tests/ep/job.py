"""Starts the ranks of a test in helper processes, and calls functions on all of them at once."""

import itertools
import sys

from harness.process import ProcessSpec

from ep.member import Member


def leave(member):
    member.group._communicator.leave()


def close(member):
    member.group.close()


class Job:
    """The ranks of one test. A function that runs on them must be defined at the top level of a module."""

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

    def start(self, spec, overrides=None):
        """Makes a group, and returns each rank's Member.

        `overrides` maps ranks to other arguments. With it, a rank's error is returned instead of raised.
        """
        self.stop()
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
        # One rank's error causes errors on the others. Print them all, and raise a failed assertion first.
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, Exception):
                print(f"Rank {rank}: {outcome.__cause__ or repr(outcome)}")
        for error in sorted(outcomes, key=lambda outcome: not isinstance(outcome, AssertionError)):
            if isinstance(error, Exception):
                raise error
        return outcomes

    def try_run(self, function, *args, ranks=None, each=None, **options):
        """Calls `function(member, ...)` on the ranks at once, and returns each one's result or error.

        `each` maps ranks to further options.
        """
        ranks = range(len(self.members)) if ranks is None else ranks
        for rank in ranks:
            self.processes[rank].send(
                function, self.members[rank], *args, **options | (each or {}).get(rank, {})
            )
        return [self.outcome(self.processes[rank]) for rank in ranks]

    def run(self, function, *args, **options):
        return self._checked(self.try_run(function, *args, **options))

    def run_program(self, spec, rank_program, **options):
        """Calls `rank_program(rank, spec, store, ...)` in one process for each rank. It makes no group."""
        self.stop()
        self.processes, store = [self.new_process(spec) for _ in range(spec.ranks)], self.new_store()
        for rank, process in enumerate(self.processes):
            process.send(rank_program, rank, spec, store, **options)
        return self._checked([self.outcome(process) for process in self.processes])

    def exit(self):
        """Closes the group, and lets the processes exit normally."""
        for step in (leave, close):
            self.run(step)
        for process in self.processes:
            process.send(sys.exit)
            assert process.exit_status() == 0

    def stop(self):
        for process in self.processes:
            process.thaw()
        alive = [rank for rank in range(len(self.members)) if self.processes[rank].reusable]
        try:
            for step in (leave, close):
                self.run(step, ranks=alive)
        finally:
            for process in self.processes:
                self._pool.release(process)
            self.processes, self.members = [], []
