"""The two sides of a round, in which an owner exports memory and a holder uses it.

The two agree on each round over a Unix socket that no network fault affects, so the engine never vouches for
itself. A fault may come at any time, so any operation may fail. Memory is checked after a failure too.
"""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass

import crossdock
import numpy as np
from crossdock import kv
from harness.memory import Buffer, Memory, RandomBytes
from harness.waiting import pause_briefly

from system.soak.checks import LARGE, SMALL, Arenas, Shape, require, require_one_of, retry_until_fenced
from system.soak.kv_cache import LAYERS, TOKENS, RequestBlocks, values_of
from system.soak.weight_updates import InferenceRank, Trainer, UpdatePlan

KINDS = (
    "write",
    "read",
    "signal",
    "notify",
    "overwrite",
    "cancel",
    "atomics",
    "messages",
    "burst",
    "hand-off",
    "weights",
)
HAND_OFF_LEASE = 5.0
BURST_SECONDS = 0.08


class PeerGone(Exception):
    """The other side's process has died, or has finished."""


@dataclass(frozen=True)
class RoundPlan:
    kind: str
    name: bytes
    reads: bool
    memory: Memory
    shape: Shape
    exports_shape: bool  # If False, the ticket covers the whole arena.
    closes: bool  # The owner fences by closing the region.
    pause: float  # The holder waits this long before it uses the ticket, so faults hit idle tickets too.
    lease: float  # The owner fences after this long, whatever the holder is doing.


@dataclass(frozen=True)
class HandOffPlan:
    request: str
    start: int
    tokens: int
    contents: RandomBytes


def wait_for_outcomes(transfers):
    """Returns whether each transfer succeeded."""
    crossdock.wait(transfers)
    return [transfer.error is None for transfer in transfers]


def await_hand_off(hand_off):
    while not hand_off.done():
        with contextlib.suppress(crossdock.Error, kv.BlocksInUse):
            hand_off.wait()
    require(not isinstance(hand_off.error, kv.Corrupted | kv.Mismatch), f"wrong byte: {hand_off.error}")
    return hand_off.error is None


class Session:
    """What a holder and an owner have in common. A session lasts until the peer's process ends."""

    def __init__(self, worker, pipe, rng, request_slot, weights_side):
        self.worker, self.endpoint, self.count = worker, worker.endpoint, worker.count
        self.pipe, self.rng = pipe, rng
        self.arenas = Arenas(self.endpoint, rng)
        self.blocks = RequestBlocks(worker.kv_cache, request_slot, rng)
        self.weights = weights_side(self)
        self.counterpart = None
        self.plan = None

    def send(self, message):
        try:
            self.pipe.send(message)
        except OSError:
            raise PeerGone from None

    def receive(self):
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            raise PeerGone from None

    def exchange_manifests(self):
        self.send(self.worker.kv_worker.manifest)
        self.counterpart = self.worker.kv_worker.connect(self.receive())

    def close(self):
        self.pipe.close()
        pause_briefly()
        self.weights.close()
        del self.weights  # It refers to this session.
        self.arenas.close()
        self.blocks.require_untouched()


class Holder(Session):
    def __init__(self, worker, pipe, rng, peer):
        super().__init__(worker, pipe, rng, peer.index, InferenceRank)
        self.peer = peer
        self._prefix = rng.randbytes(8)
        self._number = 0
        self._errors = []

    def try_stale_ticket(self, ticket):
        with self.endpoint.open(ticket) as remote:
            require(
                wait_for_outcomes([self.endpoint.write(bytes(8), remote["data"][:8])]) == [False],
                "a stale ticket works",
            )
        self.count("stale ticket refused")

    def run_round(self, kind, pause):
        """Returns whether everything succeeded."""
        rng = self.rng
        self._number += 1
        name = self._prefix + self._number.to_bytes(4, "big")
        if kind == "hand-off":
            return self._hand_off(name.hex(), pause)
        if kind == "weights":
            return self.weights.run_round(pause)
        size = LARGE if kind == "burst" or rng.random() < 0.06 else SMALL
        self._shape, theirs = Shape.pair(rng, size)
        short_lease = rng.random() < (0.5 if kind == "burst" else 0.1)
        self.plan = plan = RoundPlan(
            kind=kind,
            name=name,
            reads=kind == "read" or (kind in ("cancel", "burst") and rng.random() < 0.5),
            memory=rng.choice((Memory.HOST, Memory.SHARED)),
            shape=theirs,
            exports_shape=rng.random() < 0.5,
            closes=rng.random() < 0.15,
            pause=pause,
            lease=pause
            + (rng.uniform(0, BURST_SECONDS if kind == "burst" else 0.004) if short_lease else 2.5),
        )
        self._arena = self.arenas.take(rng.choice((Memory.HOST, Memory.SHARED)), size)
        self.send(plan)
        self.peer.last_ticket, self._owner_contents = self.receive()
        self._errors = []
        with self.endpoint.open(self.peer.last_ticket) as self._remote:
            self.worker.idle(pause)
            report = {"atomics": self._atomics, "messages": self._messages}.get(kind, self._move)()
        if rng.random() < 0.1:
            self._arena.region.close()
        self.send(report)
        fenced_early = self.receive()
        for error in self._errors:
            allowed = (crossdock.PeerLost, crossdock.Timeout)
            allowed += (crossdock.AccessDenied,) * fenced_early
            allowed += (crossdock.Cancelled,) * (kind in ("cancel", "overwrite"))
            require(isinstance(error, allowed), f"unexplained error: {error!r}")
        if not self._errors:
            self.count(kind)
        return not self._errors

    def _finish(self, transfers):
        outcomes = wait_for_outcomes(transfers)
        for transfer in transfers:
            if transfer.error is None:
                self.count(f"by {transfer.transport} {transfer.path}")
                self.count("bytes", transfer.nbytes)
            else:
                self._errors.append(transfer.error)
                self.count(type(transfer.error).__name__)
        self.count("transfers", len(transfers))
        return outcomes

    def _post(self):
        plan, here, there = self.plan, self._shape.of(self._arena.span), self._remote["data"]
        if not plan.exports_shape:
            there = plan.shape.of(there)
        if plan.reads:
            return self.endpoint.read(there, here)
        return self.endpoint.write(
            here,
            there,
            signal=self._remote["word"] if plan.kind == "signal" else None,
            notify=plan.name if plan.kind == "notify" else None,
        )

    def _burst(self):
        """Keeps copies of one transfer in flight, so that a fault or a fence finds data moving."""
        in_flight, outcomes = [self._post() for _ in range(3)], []
        self.peer.bursting.set()
        end = time.monotonic() + BURST_SECONDS
        while all(outcomes) and time.monotonic() < end:
            outcomes += self._finish([in_flight.pop(0)])
            in_flight.append(self._post())
        return all(outcomes + self._finish(in_flight))

    def _once(self, cancel):
        transfer = self._post()
        if cancel:
            time.sleep(self.rng.choice((0, 0, 0.0002, 0.001)))
            transfer.cancel()
            require(transfer.done(), "a cancelled transfer has not ended")
        return self._finish([transfer])[0]

    def _move(self):
        """Returns the source's shape, each write's contents, and whether the last transfer succeeded."""
        plan, arena, sources = self.plan, self._arena, []
        for cancel in {"overwrite": (True, False), "cancel": (True,)}.get(plan.kind, (False,)):
            succeeded = self._burst() if plan.kind == "burst" else self._once(cancel)
            before, seen = arena.contents, arena.read()
            arena.refill()
            candidates = [] if plan.reads and succeeded else [before.take(len(seen))]
            if plan.reads:
                candidates.append(self._shape.scatter(plan.shape.gather(self._owner_contents), before))
                if not succeeded:
                    # The owner may have refilled its arena meanwhile, so only the read's bounds are known.
                    in_bounds = self._shape.scatter(~self._shape.gather(before), before) != candidates[0]
                    candidates.append(np.where(in_bounds, seen, candidates[0]))
            else:
                sources.append(before)
            require_one_of(seen, candidates)
        if succeeded:
            self.count(f"{plan.shape.form} {'read' if plan.reads else 'written'}")
        return self._shape, sources, succeeded

    def _atomics(self):
        """Returns the least and the most additions that may have been applied, and the same for swaps."""
        shift = 8 * self.worker.index
        adds = [
            self.endpoint.fetch_add(self._remote["counter"], 1 << shift)
            for _ in range(self.rng.randint(1, 40))
        ]
        outcomes = self._finish(adds)
        old_values = [add.wait() >> shift & 0xFF for add in adds if add.error is None]
        require(
            len(set(old_values)) == len(old_values) and max(old_values, default=0) < len(adds),
            f"additions saw {old_values}",
        )
        for swaps in range(4):
            swap = self.endpoint.compare_swap(self._remote["word"], swaps, swaps + 1)
            if not self._finish([swap])[0]:
                return (sum(outcomes), len(adds)), (swaps, swaps + 1)
            require(swap.wait() == swaps, f"swap {swaps} saw {swap.wait()}")
        return (sum(outcomes), len(adds)), (4, 4)

    def _messages(self):
        payloads = [
            self.plan.name + bytes([number]) + self.rng.randbytes(self.rng.choice((0, 100, 70_000)))
            for number in range(self.rng.randint(1, 12))
        ]
        outcomes = self._finish([self.endpoint.notify(self._remote.peer, payload) for payload in payloads])
        return dict(zip(payloads, outcomes, strict=True))

    def _hand_off(self, request, pause):
        rng = self.rng
        self.blocks.require_untouched()
        tokens = rng.randint(1, TOKENS)
        self.plan = HandOffPlan(request, rng.choice((0, rng.randrange(tokens))), tokens, self.blocks.contents)
        self.send(self.plan)
        mode, stream = rng.choice(("push", "pull")), rng.random() < 0.5
        outgoing = self.counterpart.send(
            request,
            kv.Blocks(self.blocks.table, tokens),
            mode=mode,
            stream=stream,
            lease=HAND_OFF_LEASE,
            checksum=rng.random() < 0.3,
        )
        for layer in range(LAYERS if stream else 0):
            self.worker.idle(pause / LAYERS)
            outgoing.ready(layer)
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0, 0.003))
            with contextlib.suppress(kv.BlocksInUse):
                outgoing.abort("by chance")
        succeeded = await_hand_off(outgoing)
        self.blocks.require_untouched()
        self.blocks.refill()
        self.count(f"hand-off {mode if succeeded else type(outgoing.error).__name__}")
        self.send(succeeded)
        self.receive()
        self.worker.idle(0 if stream else pause)
        return succeeded


class Owner(Session):
    def __init__(self, worker, pipe, rng, holder):
        super().__init__(worker, pipe, rng, worker.size + holder, Trainer)
        self._shift = 8 * holder
        self._word = Buffer(self.endpoint, rng.choice((Memory.HOST, Memory.SHARED)), 8)
        self._word_at_fence = 0
        self._prefix = None
        self._failed_notifications = set()  # A failed notification may still arrive, at most once.

    def serve(self):
        self.plan = plan = self.receive()
        if isinstance(plan, HandOffPlan):
            return self._hand_off(plan)
        if isinstance(plan, UpdatePlan):
            return self.weights.serve(plan)
        self._prefix = plan.name[:8]
        arena = self.arenas.take(plan.memory, plan.shape.size)
        self._require_words_untouched()
        self._word.set_word(0)
        before = arena.contents
        spans = {"data": plan.shape.of(arena.span) if plan.exports_shape else arena.span}
        if plan.kind in ("signal", "atomics"):
            spans |= {"word": self._word.span, "counter": self.worker.shared_counter.span}
        ticket = self.endpoint.export(spans, "rw" if plan.kind == "atomics" else "r" if plan.reads else "w")
        try:
            self.send((ticket, before))
            notifications, announced = self._await_announcement(arena)
            early = announced is not None or not self.pipe.poll(0 if self._announces else plan.lease)
            unfenced = None if early else arena.read()
        finally:
            if plan.closes:
                retry_until_fenced(arena.region.close, self.count)
                self.count("region closed under a ticket")
            retry_until_fenced(lambda: self.endpoint.revoke(ticket), self.count)
            seen = arena.read()
            arena.refill()
            word = self._word_at_fence = self._word.word()
            added = self._take_back_additions()
        try:
            report = self.receive()
        except PeerGone:
            if plan.kind in ("atomics", "messages") or plan.reads:
                require_one_of(seen, [before.take(len(seen))])
            raise
        arena.require_untouched()
        self.count("fences")
        self.count("fences before the holder had finished", early and announced is None)
        sent, candidates = {}, [before.take(len(seen))]
        if plan.kind == "atomics":
            for value, (least, most) in zip((added, word), report, strict=True):
                require(least <= value <= most, f"{value} atomics were applied, not {least} to {most}")
        elif plan.kind == "messages":
            sent = report
        elif not plan.reads:
            shape, sources, succeeded = report
            candidates += [plan.shape.scatter(shape.gather(source), before) for source in sources]
            if succeeded or announced is not None or word:
                candidates = candidates[-1:]
            for earlier in (announced, unfenced if succeeded else None):
                if earlier is not None:
                    require_one_of(earlier, candidates)
            if plan.kind == "signal":
                require(succeeded <= word <= 1, f"a signal was raised {word} times")
            elif plan.kind == "notify":
                sent = {plan.name: succeeded}
        require_one_of(seen, candidates)
        self._require_notifications(notifications, sent)
        return self.send(early)

    @property
    def _announces(self):
        return self.plan.kind in ("signal", "notify")

    def _await_announcement(self, arena):
        """Returns any notifications, and the arena's bytes when the signal or notification arrived."""
        plan = self.plan
        if plan.kind == "notify" and (notifications := self.endpoint.notifications(plan.lease, plan.name)):
            return notifications, arena.read()
        if plan.kind == "signal":
            with contextlib.suppress(crossdock.Timeout):
                self.endpoint.wait_signal(self._word.span, 1, plan.lease)
                return [], arena.read()
        return [], None

    def _take_back_additions(self):
        if added := self.worker.shared_counter.word() >> self._shift & 0xFF:
            require(self.plan.kind == "atomics", "late write: to the shared counter")
            self.worker.subtract(added << self._shift)
        return added

    def _require_words_untouched(self):
        require(self._word.word() == self._word_at_fence, "late write: to a word")
        require(
            not self.worker.shared_counter.word() >> self._shift & 0xFF, "late write: to the shared counter"
        )
        require(
            not self._word.guard_damage() + self.worker.shared_counter.guard_damage(),
            "stray write: beside a word",
        )

    def _require_notifications(self, notifications, sent):
        arrived = [
            notification.payload
            for notification in notifications + self.endpoint.notifications(0, self._prefix)
        ]
        self._failed_notifications |= {payload for payload, succeeded in sent.items() if not succeeded}
        certain = [payload for payload in arrived if payload not in self._failed_notifications]
        require(certain == [payload for payload in sent if sent[payload]], "notifications are lost or wrong")
        require(max(Counter(arrived).values(), default=1) == 1, "a notification came twice")
        self._failed_notifications -= set(arrived)
        self.count("notifications", len(arrived))

    def _hand_off(self, plan):
        self.blocks.require_untouched()
        blocks = kv.Blocks(self.blocks.table, plan.tokens, plan.start)
        succeeded = await_hand_off(self.counterpart.receive(plan.request, blocks, lease=HAND_OFF_LEASE))
        seen, before = self.blocks.read(), values_of(self.blocks.contents)
        self.blocks.refill()
        after, moved = before.copy(), np.s_[:, :, plan.start : plan.tokens]
        after[moved] = values_of(plan.contents)[moved]
        candidates = [after] if succeeded else [after, before]
        require_one_of(seen.view(np.uint8), [candidate.view(np.uint8) for candidate in candidates])
        require(succeeded >= self.receive(), "a sender succeeded and its receiver did not")
        self.send(None)

    def close(self):
        super().close()
        self._require_words_untouched()
        self._word.region.close()
