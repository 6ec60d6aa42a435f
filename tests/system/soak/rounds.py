"""The two sides of a round, in which an owner lends memory and a holder uses it.

They agree on it over a socket of their own, which no cut affects, so the engine never vouches for itself.
Any operation may fail, since a fault may strike at any time; what it leaves in memory is checked either way.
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

from system.soak.checks import LARGE, SMALL, Arenas, Shape, require, require_one_of
from system.soak.kv_cache import LAYERS, TOKENS, Share, values_of

KINDS = (
    "write",
    "read",
    "signal",
    "notify",
    "overwrite",
    "cancel",
    "atomics",
    "messages",
    "storm",
    "hand-off",
)
HAND_OFF_LEASE = 5.0
STORM_SECONDS = 0.08


class Gone(Exception):
    """The other side's process has died, or has finished."""


@dataclass(frozen=True)
class Plan:
    kind: str
    name: bytes
    reads: bool
    memory: Memory
    shape: Shape
    exports_shape: bool  # if not, the ticket covers the whole arena
    closes: bool  # the owner fences by closing the region
    pause: float  # between the ticket's arrival and its use, so that faults find idle tickets too
    lease: float  # the owner fences after this long, whatever the holder is doing


@dataclass(frozen=True)
class HandOffPlan:
    request: str
    start: int
    tokens: int
    contents: RandomBytes


def ended(transfers):
    crossdock.wait(transfers)
    return [transfer.error is None for transfer in transfers]


def patiently(fence, count):
    while True:
        try:
            return fence()
        except crossdock.Timeout:
            count("fence held up by a frozen holder")


def await_hand_off(hand_off):
    while not hand_off.done():
        with contextlib.suppress(crossdock.Error, kv.BlocksInUse):
            hand_off.wait()
    require(not isinstance(hand_off.error, kv.Corrupted | kv.Mismatch), f"wrong byte: {hand_off.error}")
    return hand_off.error is None


class Side:
    def __init__(self, member, line, rng, share):
        self.member, self.endpoint, self.count = member, member.endpoint, member.count
        self.line, self.rng = line, rng
        self.arenas = Arenas(self.endpoint, rng)
        self.share = Share(member.pages, share, rng)
        self.counterpart = None
        self.plan = None

    def send(self, message):
        try:
            self.line.send(message)
        except OSError:
            raise Gone from None

    def receive(self):
        try:
            return self.line.recv()
        except (EOFError, OSError):
            raise Gone from None

    def greet(self):
        self.send(self.member.worker.manifest)
        self.counterpart = self.member.worker.connect(self.receive())

    def close(self):
        self.line.close()
        pause_briefly()
        self.arenas.close()
        self.share.require_untouched()


class Holder(Side):
    def __init__(self, member, line, rng, peer):
        super().__init__(member, line, rng, peer.index)
        self.peer = peer
        self._prefix = rng.randbytes(8)
        self._number = 0
        self._errors = []

    def try_stale_ticket(self, ticket):
        with self.endpoint.open(ticket) as remote:
            require(
                ended([self.endpoint.write(bytes(8), remote["data"][:8])]) == [False], "a stale ticket works"
            )
        self.count("stale ticket refused")

    def play(self, kind, pause):
        """Returns whether everything succeeded."""
        rng = self.rng
        self._number += 1
        name = self._prefix + self._number.to_bytes(4, "big")
        if kind == "hand-off":
            return self._hand_off(name.hex(), pause)
        size = LARGE if kind == "storm" or rng.random() < 0.06 else SMALL
        self._shape, theirs = Shape.pair(rng, size)
        hurried = rng.random() < (0.5 if kind == "storm" else 0.1)
        self.plan = plan = Plan(
            kind=kind,
            name=name,
            reads=kind == "read" or (kind in ("cancel", "storm") and rng.random() < 0.5),
            memory=rng.choice((Memory.HOST, Memory.SHARED)),
            shape=theirs,
            exports_shape=rng.random() < 0.5,
            closes=rng.random() < 0.15,
            pause=pause,
            lease=pause + (rng.uniform(0, STORM_SECONDS if kind == "storm" else 0.004) if hurried else 2.5),
        )
        self._arena = self.arenas.take(rng.choice((Memory.HOST, Memory.SHARED)), size)
        self.send(plan)
        self.peer.last_ticket, self._lent = self.receive()
        self._errors = []
        with self.endpoint.open(self.peer.last_ticket) as self._remote:
            self.member.rest(pause)
            report = {"atomics": self._atomics, "messages": self._messages}.get(kind, self._move)()
        if rng.random() < 0.1:
            self._arena.region.close()
        self.send(report)
        fenced_early = self.receive()
        for error in self._errors:
            excused = (crossdock.PeerLost, crossdock.Timeout)
            excused += (crossdock.AccessDenied,) * fenced_early
            excused += (crossdock.Cancelled,) * (kind in ("cancel", "overwrite"))
            require(isinstance(error, excused), f"unexplained error: {error!r}")
        if not self._errors:
            self.count(kind)
        return not self._errors

    def _settle(self, transfers):
        outcomes = ended(transfers)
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

    def _storm(self):
        """Keeps copies of one transfer in flight, for a fault or a fence to meet."""
        flying, outcomes = [self._post() for _ in range(3)], []
        self.peer.storming.set()
        end = time.monotonic() + STORM_SECONDS
        while all(outcomes) and time.monotonic() < end:
            outcomes += self._settle([flying.pop(0)])
            flying.append(self._post())
        return all(outcomes + self._settle(flying))

    def _once(self, cancel):
        transfer = self._post()
        if cancel:
            time.sleep(self.rng.choice((0, 0, 0.0002, 0.001)))
            transfer.cancel()
            require(transfer.done(), "a cancelled transfer has not ended")
        return self._settle([transfer])[0]

    def _move(self):
        """Returns the source's shape, each write's contents, and whether the last succeeded."""
        plan, arena, sources = self.plan, self._arena, []
        for cancel in {"overwrite": (True, False), "cancel": (True,)}.get(plan.kind, (False,)):
            succeeded = self._storm() if plan.kind == "storm" else self._once(cancel)
            before, seen = arena.contents, arena.read()
            arena.refill()
            candidates = [] if plan.reads and succeeded else [before.take(len(seen))]
            if plan.reads:
                candidates.append(self._shape.scatter(plan.shape.gather(self._lent), before))
                if not succeeded:
                    # The owner may have refilled its arena meanwhile, so only the read's bounds are known.
                    inside = self._shape.scatter(~self._shape.gather(before), before) != candidates[0]
                    candidates.append(np.where(inside, seen, candidates[0]))
            else:
                sources.append(before)
            require_one_of(seen, candidates)
        if succeeded:
            self.count(f"{plan.shape.form} {'read' if plan.reads else 'written'}")
        return self._shape, sources, succeeded

    def _atomics(self):
        """Returns the bounds of what was added to this member's byte of the common word, and of the swaps."""
        shift = 8 * self.member.index
        adds = [
            self.endpoint.fetch_add(self._remote["common"], 1 << shift)
            for _ in range(self.rng.randint(1, 40))
        ]
        outcomes = self._settle(adds)
        olds = [add.wait() >> shift & 0xFF for add in adds if add.error is None]
        require(len(set(olds)) == len(olds) and max(olds, default=0) < len(adds), f"additions saw {olds}")
        for swaps in range(4):
            swap = self.endpoint.compare_swap(self._remote["word"], swaps, swaps + 1)
            if not self._settle([swap])[0]:
                return (sum(outcomes), len(adds)), (swaps, swaps + 1)
            require(swap.wait() == swaps, f"swap {swaps} saw {swap.wait()}")
        return (sum(outcomes), len(adds)), (4, 4)

    def _messages(self):
        payloads = [
            self.plan.name + bytes([number]) + self.rng.randbytes(self.rng.choice((0, 100, 70_000)))
            for number in range(self.rng.randint(1, 12))
        ]
        outcomes = self._settle([self.endpoint.notify(self._remote.peer, payload) for payload in payloads])
        return dict(zip(payloads, outcomes, strict=True))

    def _hand_off(self, request, pause):
        rng = self.rng
        self.share.require_untouched()
        tokens = rng.randint(1, TOKENS)
        self.plan = HandOffPlan(request, rng.choice((0, rng.randrange(tokens))), tokens, self.share.contents)
        self.send(self.plan)
        mode, stream = rng.choice(("push", "pull")), rng.random() < 0.5
        outgoing = self.counterpart.send(
            request,
            kv.Blocks(self.share.table, tokens),
            mode=mode,
            stream=stream,
            lease=HAND_OFF_LEASE,
            checksum=rng.random() < 0.3,
        )
        for layer in range(LAYERS if stream else 0):
            self.member.rest(pause / LAYERS)
            outgoing.ready(layer)
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0, 0.003))
            with contextlib.suppress(kv.BlocksInUse):
                outgoing.abort("by chance")
        succeeded = await_hand_off(outgoing)
        self.share.require_untouched()
        self.share.refill()
        self.count(f"hand-off {mode if succeeded else type(outgoing.error).__name__}")
        self.send(succeeded)
        self.receive()
        self.member.rest(0 if stream else pause)
        return succeeded


class Owner(Side):
    def __init__(self, member, line, rng, holder):
        super().__init__(member, line, rng, member.size + holder)
        self._shift = 8 * holder
        self._word = Buffer(self.endpoint, rng.choice((Memory.HOST, Memory.SHARED)), 8)
        self._word_at_fence = 0
        self._prefix = None
        self._in_doubt = set()  # notifications that failed, and so may yet arrive, once

    def serve(self):
        self.plan = plan = self.receive()
        if isinstance(plan, HandOffPlan):
            return self._hand_off(plan)
        self._prefix = plan.name[:8]
        arena = self.arenas.take(plan.memory, plan.shape.size)
        self._require_words_untouched()
        self._word.set_word(0)
        before = arena.contents
        spans = {"data": plan.shape.of(arena.span) if plan.exports_shape else arena.span}
        if plan.kind in ("signal", "atomics"):
            spans |= {"word": self._word.span, "common": self.member.common.span}
        ticket = self.endpoint.export(spans, "rw" if plan.kind == "atomics" else "r" if plan.reads else "w")
        try:
            self.send((ticket, before))
            notes, announced = self._await_announcement(arena)
            early = announced is not None or not self.line.poll(0 if self._announces else plan.lease)
            unfenced = None if early else arena.read()
        finally:
            if plan.closes:
                patiently(arena.region.close, self.count)
                self.count("region closed under a ticket")
            patiently(lambda: self.endpoint.revoke(ticket), self.count)
            seen = arena.read()
            arena.refill()
            word = self._word_at_fence = self._word.word()
            added = self._take_back_additions()
        try:
            report = self.receive()
        except Gone:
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
        self._require_notes(notes, sent)
        return self.send(early)

    @property
    def _announces(self):
        return self.plan.kind in ("signal", "notify")

    def _await_announcement(self, arena):
        """Returns any notifications, and what the arena held the moment that the write was announced."""
        plan = self.plan
        if plan.kind == "notify" and (notes := self.endpoint.notifications(plan.lease, plan.name)):
            return notes, arena.read()
        if plan.kind == "signal":
            with contextlib.suppress(crossdock.Timeout):
                self.endpoint.wait_signal(self._word.span, 1, plan.lease)
                return [], arena.read()
        return [], None

    def _take_back_additions(self):
        if added := self.member.common.word() >> self._shift & 0xFF:
            require(self.plan.kind == "atomics", "late write: to the common word")
            self.member.subtract(added << self._shift)
        return added

    def _require_words_untouched(self):
        require(self._word.word() == self._word_at_fence, "late write: to a word")
        require(not self.member.common.word() >> self._shift & 0xFF, "late write: to the common word")
        require(not self._word.damage() + self.member.common.damage(), "stray write: beside a word")

    def _require_notes(self, notes, sent):
        arrived = [note.payload for note in notes + self.endpoint.notifications(0, self._prefix)]
        self._in_doubt |= {payload for payload, succeeded in sent.items() if not succeeded}
        certain = [payload for payload in arrived if payload not in self._in_doubt]
        require(certain == [payload for payload in sent if sent[payload]], "notifications are lost or wrong")
        require(max(Counter(arrived).values(), default=1) == 1, "a notification came twice")
        self._in_doubt -= set(arrived)
        self.count("notifications", len(arrived))

    def _hand_off(self, plan):
        self.share.require_untouched()
        blocks = kv.Blocks(self.share.table, plan.tokens, plan.start)
        succeeded = await_hand_off(self.counterpart.receive(plan.request, blocks, lease=HAND_OFF_LEASE))
        seen, before = self.share.read(), values_of(self.share.contents)
        self.share.refill()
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
