"""Helper processes, and handles that let a test use their objects as if they were its own."""

import collections
import contextlib
import io
import operator
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from harness import helper, in_helper
from harness.template import Template, can_fork
from harness.waiting import MAX_WAIT

REPLY_SECONDS = 4 * MAX_WAIT


class HelperFailed(Exception):
    pass


class HelperTraceback(Exception):
    pass


@dataclass(frozen=True)
class ProcessSpec:
    """The choices that are fixed when a helper starts. Helpers with equal specs are interchangeable."""

    torch: bool = False
    expandable_segments: bool = False
    launcher: tuple[str, ...] = ()

    @property
    def can_be_forked(self):
        """CUDA does not survive a fork. A launcher such as `unshare` must run anew for each helper."""
        programs = {Path(word).name for word in self.launcher if "=" not in word and word[0] != "-"}
        return not self.torch and programs <= {"env", "nsenter"} and can_fork()

    def environment(self):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("CROSSDOCK_") and not name.endswith("_ALLOC_CONF")
        }
        search_path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        return inherited | {
            "PYTHONPATH": os.pathsep.join(search_path),
            "PYTHONFAULTHANDLER": "1",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{self.expandable_segments}",
        }


class Handle:
    """A proxy for an object in a helper. `helper.BY_VALUE` lists the results that are copied instead."""

    def __init__(self, process, reference):
        self.process = process
        self.reference = reference

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self.process.run(getattr, self, name)

    def __call__(self, *args, **kwargs):
        return self.process.run(helper.call, self, *args, **kwargs)

    def __getitem__(self, key):
        return self.process.run(operator.getitem, self, key)

    def __repr__(self):
        return f"<{self.reference.kind} in process {self.process.pid}>"


class _Pickler(pickle.Pickler):
    def __init__(self, file, process):
        super().__init__(file)
        self._process = process

    def persistent_id(self, value):
        if not isinstance(value, Handle):
            return None
        assert value.process is self._process, f"{value!r} was passed to another process"
        return value.reference.index


class Process:
    """One helper process, seen from the test."""

    def __init__(self, spec, template=None):
        self.spec = spec
        self.reusable = True
        request_read, request_write = os.pipe()
        reply_read, reply_write = os.pipe()
        if template:
            self._child = template.fork(request_read, reply_write)
        else:
            arguments = [str(request_read), str(reply_write), str(int(spec.torch))]
            self._child = subprocess.Popen(
                [*spec.launcher, sys.executable, "-c", "from harness.helper import main; main()", *arguments],
                env=spec.environment(),
                stdin=subprocess.DEVNULL,
                pass_fds=(request_read, reply_write),
            )
        self.pid = self._child.pid
        os.close(request_read)
        os.close(reply_write)
        self._requests = Connection(request_write, readable=False)
        self._replies = Connection(reply_read, writable=False)
        self._reply_pending = False

    def run(self, function, /, *args, **kwargs):
        """Calls a module-level function, or a handle, in the helper's main thread."""
        self.send(function, *args, **kwargs)
        return self.receive()

    def start(self, function, /, *args, **kwargs):
        """Starts the call in a new thread of the helper. Returns the handle of its `in_helper.Background`."""
        return self.run(in_helper.Background, function, *args, **kwargs)

    def send(self, function, /, *args, **kwargs):
        assert not self._reply_pending, f"process {self.pid} is still busy with an earlier call"
        request = io.BytesIO()
        _Pickler(request, self).dump((function, args, kwargs))
        self._reply_pending = True
        self._requests.send_bytes(request.getvalue())

    def receive(self):
        if not self._replies.poll(REPLY_SECONDS):
            self._child.send_signal(signal.SIGABRT)  # faulthandler then prints every thread's stack.
            raise HelperFailed(f"process {self.pid} gave no answer in {REPLY_SECONDS} s")
        try:
            value, trace = self._replies.recv()
        except EOFError:
            raise HelperFailed(f"process {self.pid} ended with status {self.exit_status()}") from None
        self._reply_pending = False
        if trace is not None:
            raise value from HelperTraceback(trace)
        return helper.map_leaves(self._wrap_reference, value)

    def _wrap_reference(self, value):
        return Handle(self, value) if isinstance(value, helper.Reference) else value

    def freeze(self):
        self._child.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self._child.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    @contextlib.contextmanager
    def slowed(self):
        """Slows the process down by freezing it for most of the time."""
        finished = threading.Event()

        def freeze_repeatedly():
            while not finished.wait(0.001):
                with self.frozen():
                    finished.wait(0.004)

        thread = threading.Thread(target=freeze_repeatedly)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()

    @contextlib.contextmanager
    def gil_held(self):
        """No other thread of the process can take the GIL inside this block."""
        with tempfile.TemporaryDirectory() as folder:
            fifo = os.path.join(folder, "fifo")
            os.mkfifo(fifo)
            self.send(in_helper.hold_gil_while_open, fifo)
            with open(fifo, "wb"):
                yield
            self.receive()

    def interrupt(self):
        self._child.send_signal(signal.SIGINT)

    def kill(self):
        self.reusable = False
        self._child.kill()
        self._child.wait()
        self._requests.close()
        self._replies.close()

    def exit_status(self):
        self.reusable = False
        return self._child.wait(MAX_WAIT)

    def resident_bytes(self):
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def status_bytes(self, field):
        """Returns one of the sizes in /proc/PID/status."""
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1])

    def peak_bytes(self):
        return self.status_bytes("VmHWM")

    def reset_peak_bytes(self):
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")
        return self.peak_bytes()

    def engine_threads(self):
        """Returns the /proc folder of each of the engine's threads."""
        threads = Path(f"/proc/{self.pid}/task").iterdir()
        return [thread for thread in threads if (thread / "comm").read_text().startswith("crossdock")]

    def engine_wakeups(self):
        """Returns a value that changes whenever one of the engine's threads runs."""
        threads = self.engine_threads()
        assert threads
        return [
            (
                re.findall(r"ctxt_switches:.*", (thread / "status").read_text()),
                (thread / "stat").read_text().split()[13:15],
            )
            for thread in threads
        ]

    def resources(self):
        return {
            "descriptors": len(os.listdir(f"/proc/{self.pid}/fd")),
            "threads": len(os.listdir(f"/proc/{self.pid}/task")),
            "mappings": len(Path(f"/proc/{self.pid}/maps").read_bytes().splitlines()),
            "bytes": self.resident_bytes(),
        }

    def reset(self):
        """Returns a description of each overwritten guard. If the reset fails, the helper is not reused."""
        if not self.reusable or self._reply_pending:
            self.reusable = False
            return []
        self.reusable = False
        guard_damage = self.run(helper.reset)
        self.reusable = True
        return guard_damage


class Pool:
    """Keeps helpers between tests, because starting torch and CUDA takes seconds.

    Where it can, it forks new helpers from templates, which have already imported `modules`.
    """

    def __init__(self, *modules):
        self._modules = "multiprocessing.connection", "numpy.random", "pytest", *modules
        self._idle = []
        # Two templates take turns, so that neighbouring helpers differ in their hash seed.
        self._templates = collections.defaultdict(lambda: collections.deque([None, None]))

    def prepare(self, *specs):
        """Starts the missing helpers now, so that they load in parallel."""
        ready = [self.take(spec) for spec in specs]
        self._idle[:0] = ready

    def take(self, spec):
        for process in self._idle:
            if process.spec == spec:
                self._idle.remove(process)
                return process
        return Process(spec, self._next_template(spec) if spec.can_be_forked else None)

    def _next_template(self, spec):
        environment = spec.environment()
        environment.pop("PYTEST_CURRENT_TEST", None)
        turns = self._templates[spec, frozenset(environment.items())]
        turns.rotate()
        if turns[0] is None or turns[0].closed:
            turns[0] = Template(spec.launcher, environment, self._modules)
        return turns[0]

    def release(self, process):
        try:
            return process.reset()
        finally:
            if process.reusable:
                self._idle.append(process)
            else:
                process.kill()

    def close(self):
        while self._idle:
            self._idle.pop().kill()
        while self._templates:
            for template in filter(None, self._templates.popitem()[1]):
                template.close()
