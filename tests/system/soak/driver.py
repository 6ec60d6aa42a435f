"""Starts the members, strikes them, and judges the run."""

import contextlib
import random
import tempfile
import time
from collections import Counter
from dataclasses import dataclass

from harness import in_helper
from harness.memory import KIB, MIB
from harness.process import Process, ProcessSpec

from system.soak.checks import FORMS, require
from system.soak.rounds import KINDS
from system.soak.worker import HANG_SECONDS, TIMEOUT, Member, footprint


@dataclass(frozen=True)
class Seat:
    host: int
    transports: tuple[str, ...]
    cross_memory: bool = True
    elder: bool = False  # never killed, so that what it leaks adds up


# UCX lists devices from sysfs, which shows it only the loopback here, so its seats share a host.
SEATS = (
    Seat(0, ("shm", "tcp"), elder=True),
    Seat(0, ("shm", "tcp"), cross_memory=False),
    Seat(0, ("shm", "tcp")),
    Seat(0, ("tcp",)),
    Seat(1, ("shm", "ucx", "tcp"), cross_memory=False, elder=True),
    Seat(1, ("shm", "tcp")),
    Seat(1, ("ucx", "tcp")),
    Seat(1, ("shm", "ucx", "tcp")),
)
# The first few come in this order, the slowest to mend first, so that a short run sees them all.
FAULTS = ("kill", "long cut", "long freeze", "short freeze", "reset", "short cut")
REQUIRED = (
    *(kind for kind in KINDS if kind != "hand-off"),
    *(f"{form} {way}" for form in FORMS for way in ("read", "written")),
    *(f"hand-off {ending}" for ending in ("push", "pull", "Aborted")),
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

# What a process may gain by the time its endpoint has closed: lazily loaded code, and pools that level off.
SLACK = {"heap bytes": 2 * MIB, "resident bytes": 24 * MIB}
# What an open endpoint may have besides: UCX's context, and its connections to the other elder.
OPEN_SLACK = SLACK | {"descriptors": 16, "threads": 4, "shared mappings": 2}
# An open endpoint remembers the peers that it has lost, with its answers to their last calls.
BYTES_PER_LOST_PEER = 32 * KIB


class Soak:
    """The seed fixes the faults and each thread's choices. How they interleave is up to the scheduler."""

    def __init__(self, hosts, seed, *, ucx, pause, fault_interval):
        self._hosts, self._seed, self._ucx = hosts, seed, ucx
        self._pause, self._fault_interval = pause, fault_interval
        self._rng = random.Random(seed)
        self._processes, self._members, self._bases = {}, {}, {}
        self._lives = Counter()
        self._mending = {}  # by what is broken, a seat or "link": whether it is time to mend it, and how
        self.counts = Counter()
        self.growth = {}

    def run(self, seconds):
        """Raises Violation if a promise is broken."""
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(tempfile.TemporaryDirectory())
            stack.callback(self._clean_up)
            for seat in range(len(SEATS)):
                self._launch(seat)
            for seat in range(len(SEATS)):
                self._join(seat)
            for member in self._members.values():
                member.start()
            self._strike_for(seconds)
            self._require_recovery()
            self._require_no_leak()

    def _clean_up(self):
        for process in self._processes.values():
            process.kill()
        self._hosts[0].set_link("up")

    def _launch(self, seat):
        # With more arenas, malloc_trim leaves free memory resident, which would hide a leak or look like one.
        launcher = (*self._hosts[SEATS[seat].host].launcher, "env", "MALLOC_ARENA_MAX=1")
        self._processes[seat] = Process(ProcessSpec(launcher=launcher))

    def _join(self, seat):
        process, place = self._processes[seat], SEATS[seat]
        self._lives[seat] += 1
        # UCX may use the loopback only if the endpoint listens there too.
        host = "0.0.0.0" if "ucx" in place.transports else self._hosts[place.host].address
        bare = process.run(footprint)
        member = process.run(
            Member,
            seat,
            len(SEATS),
            self._folder,
            f"{self._seed} {seat} {self._lives[seat]}",
            self._pause,
            {
                "CROSSDOCK_SHM_CROSS_MEMORY": str(int(place.cross_memory)),
                "UCX_TLS": "tcp",
                "UCX_NET_DEVICES": "lo",
            },
            listen=f"{host}:{7000 + seat}",
            transports=[name for name in place.transports if name != "ucx" or self._ucx],
        )
        self._bases[seat] = bare, process.run(footprint)
        self._members[seat] = member

    def _rejoin(self, seat):
        self._join(seat)
        self._members[seat].start()

    def _awake(self):
        return [seat for seat in range(len(SEATS)) if seat not in self._mending]

    def _collect(self, seat):
        counts, problems = self._members[seat].report()
        self.counts.update(counts)
        require(not problems, f"seed {self._seed}, member {seat}: " + "\n".join(problems))

    def _tend(self, seconds):
        """Mends what is due for this long, and then hears from the members."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(0.02)
            for broken, (is_due, mend) in list(self._mending.items()):
                if is_due():
                    mend()
                    del self._mending[broken]
        for seat in self._awake():
            self._collect(seat)

    def _await(self, complaint):
        end = time.monotonic() + HANG_SECONDS
        while found := complaint():
            require(time.monotonic() < end, f"seed {self._seed}: {found}")
            self._tend(0.1)

    def _missing(self):
        return [what for what in (*REQUIRED, *["by ucx stream"] * self._ucx) if not self.counts[what]]

    def _strike_for(self, seconds):
        """Goes on past `seconds` if something has yet to happen, as on a busy machine."""
        end, deck = time.monotonic() + seconds, list(FAULTS)
        while time.monotonic() < end or self._missing():
            require(time.monotonic() < end + 2 * HANG_SECONDS, f"never happened: {self._missing()}")
            self._tend(self._rng.uniform(0.5, 1.5) * self._fault_interval)
            deck = deck or self._rng.sample(FAULTS, len(FAULTS))
            self._strike(deck.pop(0), random.Random(self._rng.getrandbits(63)))

    def _strike(self, fault, rng):
        """Has bulk data flow between two members, and strikes one of them or the link between them."""
        seats = [seat for seat in rng.sample(range(len(SEATS)), len(SEATS)) if seat not in self._mending]
        victim = next((seat for seat in seats if fault != "kill" or not SEATS[seat].elder), None)
        if len(seats) < 5 or (fault.endswith("cut") and "link" in self._mending):
            return
        afar = fault.endswith("cut") or fault == "reset"
        other = next(
            seat for seat in seats if seat != victim and (not afar or SEATS[seat].host != SEATS[victim].host)
        )
        holder, owner = rng.sample((victim, other), 2)
        process = self._processes[victim]
        self._collect(victim)
        self.counts["faults amid bulk data"] += self._members[holder].provoke(owner)
        time.sleep(rng.uniform(0, 0.02))
        end = time.monotonic() + (TIMEOUT * rng.uniform(1.2, 2) if "long" in fault else rng.uniform(0.05, 1))

        def due():
            return time.monotonic() > end

        if fault == "kill":
            process.kill()
            self._launch(victim)
            restart = in_helper.Background(self._rejoin, victim)
            self._mending[victim] = restart.done, restart.result
        elif fault.endswith("freeze"):
            process.freeze()
            self._mending[victim] = due, process.thaw
        elif fault.endswith("cut"):
            self._hosts[0].set_link("down")
            self._mending["link"] = due, lambda: self._hosts[0].set_link("up")
        elif not process.run(in_helper.cut_connections):
            return
        self.counts[f"fault: {fault}"] += 1

    def _require_recovery(self):
        self._await(lambda: self._mending)
        calm = time.monotonic()

        def unserved():
            pairs = [(seat, peer) for seat, member in self._members.items() for peer in member.unserved(calm)]
            return pairs and f"hang: these holders and owners have not recovered: {pairs}"

        self._await(unserved)
        for member in self._members.values():
            member.stop()
        self._await(
            lambda: not all(member.stopped() for member in self._members.values()) and "hang: at the end"
        )
        self._tend(0)

    def _require_no_leak(self):
        """Closing an endpoint would free what it had hoarded, so the elders are first measured open."""
        elders = [seat for seat, place in enumerate(SEATS) if place.elder]
        for member in self._members.values():
            member.release()
        for seat, member in self._members.items():
            self._await(lambda seat=seat, member=member: self._held(seat, member))
        for seat in self._members.keys() - elders:
            self._members[seat].close()
        for seat in elders:
            self._await(lambda seat=seat: self._excess(seat, is_open=True))
        for seat in elders:
            self._members[seat].close()
        for seat in self._members:
            self._await(lambda seat=seat: self._excess(seat, is_open=False))

    @staticmethod
    def _held(seat, member):
        held = {what: amount for what, amount in member.holdings().items() if amount}
        return held and f"leak: member {seat} still has {held}"

    def _excess(self, seat, is_open):
        base, slack = self._bases[seat][is_open], OPEN_SLACK if is_open else SLACK
        if is_open:
            slack = slack | {
                "heap bytes": slack["heap bytes"] + BYTES_PER_LOST_PEER * self.counts["fault: kill"]
            }
        growth = {what: now - base[what] for what, now in self._processes[seat].run(footprint).items()}
        label = f"member {seat}, {'open' if is_open else 'closed'}"
        self.growth[label] = growth
        excess = {what: amount for what, amount in growth.items() if amount > slack.get(what, 0)}
        return excess and f"leak: {label}, has grown by {excess}"
