"""Starts the workers, injects faults, and then checks that all recover and that nothing leaks."""

import contextlib
import random
import tempfile
import time
from collections import Counter
from dataclasses import dataclass

from harness import in_helper
from harness.memory import KIB, MIB
from harness.process import Process, ProcessSpec
from harness.routes import with_libfabric_shim

from system.soak.checks import FORMS, require
from system.soak.rounds import KINDS
from system.soak.worker import HANG_SECONDS, TIMEOUT, Worker, footprint, net_endpoints, warm_up


@dataclass(frozen=True)
class WorkerSpec:
    host: int
    transports: tuple[str, ...]
    cross_memory: bool = True
    long_lived: bool = False  # Such a worker is never killed, so its leaks add up.


# UCX lists devices from sysfs, where it sees only the loopback. So the workers that use UCX share a host.
WORKER_SPECS = (
    WorkerSpec(0, ("shm", "tcp"), long_lived=True),
    WorkerSpec(0, ("shm", "tcp"), cross_memory=False),
    WorkerSpec(0, ("shm", "libfabric", "tcp")),
    WorkerSpec(0, ("libfabric", "tcp")),
    WorkerSpec(1, ("shm", "ucx", "libfabric", "tcp"), cross_memory=False, long_lived=True),
    WorkerSpec(1, ("shm", "libfabric", "tcp")),
    WorkerSpec(1, ("ucx", "tcp")),
    WorkerSpec(1, ("shm", "ucx", "tcp")),
)
# The transports whose libraries may be missing, and a path that each must be seen to take.
OPTIONAL = {"libfabric": "one-sided", "ucx": "stream"}
# The first faults come in this order. The longest go first, so that even a short run sees every kind.
FAULTS = ("kill", "long cut", "long freeze", "short freeze", "reset", "short cut")
# The run goes on until each of these events has been counted at least once.
REQUIRED = (
    *(kind for kind in KINDS if kind not in ("hand-off", "weights")),
    *(f"{form} {way}" for form in FORMS for way in ("read", "written")),
    *(f"hand-off {ending}" for ending in ("push", "pull", "Aborted")),
    *(f"weights {way}" for way in ("staged", "in place", "by delta", "relayed")),
    *(f"by shm {path}" for path in ("mapped", "cross-memory", "ring")),
    *(f"fault: {fault}" for fault in FAULTS),
    *(
        "by tcp stream",
        "Cancelled",
        "AccessDenied",
        "PeerLost",
        "Timeout",
        "faults amid bulk data",
        "stale ticket refused",
    ),
    *("fences before the holder had finished", "region closed under a ticket", "notifications"),
)

# The growth allowed in a process whose endpoint has closed. It covers lazily loaded code.
SLACK = {"heap bytes": MIB, "resident bytes": 24 * MIB}
# An open endpoint also has UCX's context, and its connections to the other long-lived worker.
OPEN_SLACK = SLACK | {"descriptors": 16, "threads": 4, "shared mappings": 2}
# An open endpoint remembers the peers that it has lost, and its replies to their last calls.
BYTES_PER_LOST_PEER = 32 * KIB
# Before libfabric 1.18, `net` leaks an fi_info for each endpoint, and for each connection that it accepts.
BYTES_PER_NET_ENDPOINT = 1200


class Soak:
    """The seed fixes the faults and each thread's choices, but the scheduler decides how they interleave."""

    def __init__(self, hosts, seed, *, missing=(), pause, fault_interval):
        """`missing` names those of OPTIONAL that this machine lacks."""
        self._hosts, self._seed, self._missing_transports = hosts, seed, missing
        self._pause, self._fault_interval = pause, fault_interval
        self._rng = random.Random(seed)
        self._processes, self._workers, self._baselines = {}, {}, {}
        self._incarnations = Counter()
        # The key is a worker's index or "link". The value is two functions: `is_due` and `repair`.
        self._active_faults = {}
        self.counts = Counter()
        self.growth = {}

    def run(self, seconds):
        """Raises Violation if a promise is broken."""
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(tempfile.TemporaryDirectory())
            stack.callback(self._clean_up)
            for index in range(len(WORKER_SPECS)):
                self._start_process(index)
            for index in range(len(WORKER_SPECS)):
                self._create_worker(index)
            for worker in self._workers.values():
                worker.start()
            self._inject_faults_for(seconds)
            self._require_recovery()
            self._require_no_leak()

    def _clean_up(self):
        for process in self._processes.values():
            process.kill()
        self._hosts[0].set_link("up")

    def _transports_of(self, index):
        return [name for name in WORKER_SPECS[index].transports if name not in self._missing_transports]

    def _start_process(self, index):
        # With more arenas, malloc_trim leaves free memory resident, which would hide a leak or look like one.
        # What a thread's own cache holds is free, but malloc counts it as in use.
        tunables = "GLIBC_TUNABLES=glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0"
        launcher = (*self._hosts[WORKER_SPECS[index].host].launcher, "env", tunables)
        if "libfabric" in self._transports_of(index):
            launcher += with_libfabric_shim()
        self._processes[index] = Process(ProcessSpec(launcher=launcher))

    def _create_worker(self, index):
        process, spec = self._processes[index], WORKER_SPECS[index]
        self._incarnations[index] += 1
        # UCX may use the loopback only if the endpoint listens there too.
        host = "0.0.0.0" if "ucx" in spec.transports else self._hosts[spec.host].address
        process.run(warm_up)
        without_endpoint = process.run(footprint)
        worker = process.run(
            Worker,
            index,
            len(WORKER_SPECS),
            self._folder,
            f"{self._seed} {index} {self._incarnations[index]}",
            self._pause,
            {
                "CROSSDOCK_SHM_CROSS_MEMORY": str(int(spec.cross_memory)),
                "UCX_TLS": "tcp",
                "UCX_NET_DEVICES": "lo",
            },
            listen=f"{host}:{7000 + index}",
            transports=self._transports_of(index),
        )
        self._baselines[index] = without_endpoint, process.run(footprint)
        self._workers[index] = worker

    def _restart_worker(self, index):
        self._create_worker(index)
        self._workers[index].start()

    def _healthy_workers(self):
        return [index for index in range(len(WORKER_SPECS)) if index not in self._active_faults]

    def _collect(self, index):
        counts, problems = self._workers[index].report()
        self.counts.update(counts)
        require(not problems, f"seed {self._seed}, worker {index}: " + "\n".join(problems))

    def _supervise(self, seconds):
        """For `seconds`, repairs each fault that is due. Then collects the workers' reports."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(0.02)
            for broken, (is_due, repair) in list(self._active_faults.items()):
                if is_due():
                    repair()
                    del self._active_faults[broken]
        for index in self._healthy_workers():
            self._collect(index)

    def _wait_until_clear(self, find_problem):
        """`find_problem` returns a description of what is still wrong, or a false value."""
        end = time.monotonic() + HANG_SECONDS
        while found := find_problem():
            require(time.monotonic() < end, f"seed {self._seed}: {found}")
            self._supervise(0.1)

    def _missing(self):
        paths = [
            f"by {name} {path}" for name, path in OPTIONAL.items() if name not in self._missing_transports
        ]
        return [what for what in (*REQUIRED, *paths) if not self.counts[what]]

    def _inject_faults_for(self, seconds):
        """Runs past `seconds` if a required event has not yet happened, as on a busy machine."""
        end, upcoming = time.monotonic() + seconds, list(FAULTS)
        while time.monotonic() < end or self._missing():
            require(time.monotonic() < end + 2 * HANG_SECONDS, f"never happened: {self._missing()}")
            self._supervise(self._rng.uniform(0.5, 1.5) * self._fault_interval)
            upcoming = upcoming or self._rng.sample(FAULTS, len(FAULTS))
            self._inject(upcoming.pop(0), random.Random(self._rng.getrandbits(63)))

    def _inject(self, fault, rng):
        """Starts bulk transfers between two workers, and then breaks one worker or the link between them."""
        indices = [
            index
            for index in rng.sample(range(len(WORKER_SPECS)), len(WORKER_SPECS))
            if index not in self._active_faults
        ]
        victim = next(
            (index for index in indices if fault != "kill" or not WORKER_SPECS[index].long_lived), None
        )
        if len(indices) < 5 or (fault.endswith("cut") and "link" in self._active_faults):
            return
        across_hosts = fault.endswith("cut") or fault == "reset"
        other = next(
            index
            for index in indices
            if index != victim and (not across_hosts or WORKER_SPECS[index].host != WORKER_SPECS[victim].host)
        )
        holder, owner = rng.sample((victim, other), 2)
        process = self._processes[victim]
        self._collect(victim)
        self.counts["faults amid bulk data"] += self._workers[holder].start_burst(owner)
        time.sleep(rng.uniform(0, 0.02))
        end = time.monotonic() + (TIMEOUT * rng.uniform(1.2, 2) if "long" in fault else rng.uniform(0.05, 1))

        def due():
            return time.monotonic() > end

        if fault == "kill":
            process.kill()
            self._start_process(victim)
            restart = in_helper.Background(self._restart_worker, victim)
            self._active_faults[victim] = restart.done, restart.result
        elif fault.endswith("freeze"):
            process.freeze()
            self._active_faults[victim] = due, process.thaw
        elif fault.endswith("cut"):
            self._hosts[0].set_link("down")
            self._active_faults["link"] = due, lambda: self._hosts[0].set_link("up")
        elif not process.run(in_helper.cut_connections):
            return
        self.counts[f"fault: {fault}"] += 1

    def _require_recovery(self):
        self._wait_until_clear(lambda: self._active_faults)
        repaired_at = time.monotonic()

        def unrecovered():
            pairs = [
                (index, peer)
                for index, worker in self._workers.items()
                for peer in worker.unrecovered(repaired_at)
            ]
            return pairs and f"hang: these holders and owners have not recovered: {pairs}"

        self._wait_until_clear(unrecovered)
        for worker in self._workers.values():
            worker.stop()
        self._wait_until_clear(
            lambda: not all(worker.stopped() for worker in self._workers.values()) and "hang: at the end"
        )
        self._supervise(0)

    def _require_no_leak(self):
        """Closing an endpoint would free its leaks, so long-lived workers are first measured while open."""
        long_lived = [index for index, spec in enumerate(WORKER_SPECS) if spec.long_lived]
        for worker in self._workers.values():
            worker.release()
        for index, worker in self._workers.items():
            self._wait_until_clear(lambda index=index, worker=worker: self._unreleased(index, worker))
        for index in self._workers.keys() - long_lived:
            self._workers[index].close()
        for index in long_lived:
            self._wait_until_clear(lambda index=index: self._excess(index, is_open=True))
        for index in long_lived:
            self._workers[index].close()
        for index in self._workers:
            self._wait_until_clear(lambda index=index: self._excess(index, is_open=False))

    @staticmethod
    def _unreleased(index, worker):
        held = {what: amount for what, amount in worker.open_resources().items() if amount}
        return held and f"leak: worker {index} still has {held}"

    def _excess(self, index, is_open):
        process, base = self._processes[index], self._baselines[index][is_open]
        growth = {what: now - base[what] for what, now in process.run(footprint).items()}
        label = f"worker {index}, {'open' if is_open else 'closed'}"
        self.growth[label] = dict(growth)
        slack = dict(OPEN_SLACK if is_open else SLACK)
        if is_open:
            slack["heap bytes"] += BYTES_PER_LOST_PEER * self.counts["fault: kill"]
        if "libfabric" in self._transports_of(index):
            leaked = BYTES_PER_NET_ENDPOINT * process.run(net_endpoints)
            slack["heap bytes"] += leaked
            self.growth[label]["heap bytes that libfabric's `net` leaks"] = leaked
        excess = {what: amount for what, amount in growth.items() if amount > slack.get(what, 0)}
        return excess and f"leak: {label}, has grown by {excess}"
