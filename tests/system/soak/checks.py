"""Buffers whose contents are always known, and random spans whose bytes numpy can find by itself."""

from dataclasses import dataclass

import crossdock
import numpy as np
from harness.memory import GUARD, GUARD_BYTES, KIB, MIB, Buffer, Memory, RandomBytes, bare_tensor, difference
from numpy.lib.stride_tricks import sliding_window_view

SMALL, LARGE = 256 * KIB, 6 * MIB
FORMS = ("range", "blocks", "grid", "segments")


class Violation(Exception):
    """The engine has broken one of its promises."""


def require(condition, message):
    if not condition:
        raise Violation(message)


def retry_until_fenced(fence, count):
    while True:
        try:
            return fence()
        except crossdock.Timeout:
            count("fence held up by a frozen holder")


def random_contents(rng):
    return RandomBytes(rng.getrandbits(63))


def require_one_of(actual, candidates):
    """Each byte must equal the byte at that position in at least one of the candidate arrays."""
    wrong = actual != candidates[0]
    for other in candidates[1:]:
        wrong &= actual != other
    if wrong.any():
        raise Violation(f"wrong byte: {wrong.sum()} of {wrong.size}, the first at {wrong.argmax()}")


@dataclass(frozen=True)
class Shape:
    """A random span: `count` runs of `run` bytes, which `seed` places in a buffer of `size` bytes."""

    form: str
    size: int
    run: int
    count: int
    seed: int

    @classmethod
    def pair(cls, rng, size):
        """Returns two shapes with the same total length, but perhaps with runs of different lengths."""
        most = size // 2 if size == LARGE or rng.random() < 0.5 else 4 * KIB
        run = rng.choice(
            [run for run in (1, 24, 512, 4 * KIB, 4099, 32 * KIB) if most >> 13 < run <= most // 8]
        )
        count = 8 * rng.randint(max(1, most // run // 16), most // run // 8)
        return [
            cls(rng.choice(FORMS), size, run * joined, count // joined, rng.getrandbits(63))
            for joined in (rng.choice((1, 2)), rng.choice((1, 2)))
        ]

    def _lay_out(self):
        """Returns each run's offset, and a function that selects the same bytes from a span."""
        rng, run, count = np.random.default_rng(self.seed), self.run, self.count
        if self.form == "range":
            start = int(rng.integers(self.size - run * count))
            return start + run * np.arange(count), lambda span: span[start : start + run * count]
        pitch = run + int(rng.integers(run // 2 + 1))
        offset = int(rng.integers(64))
        cells = (self.size - offset) // pitch
        if self.form == "grid":
            ids = rng.permutation(cells // 4)[: count // 4]
            starts = offset + pitch * (4 * ids[:, None] + [0, 2, 1, 3]).ravel()
            axes = [(2, pitch), (2, 2 * pitch)]
            return starts, lambda span: span.blocks(ids, run, 4 * pitch, offset, axes=axes)
        ids = rng.permutation(cells)[:count]
        starts = offset + pitch * ids
        if self.form == "blocks":
            return starts, lambda span: span.blocks(ids, run, pitch, offset)
        cuts = rng.integers(run + 1, size=count)
        offsets, lengths = np.c_[starts, starts + cuts].ravel(), np.c_[cuts, run - cuts].ravel()
        return starts, lambda span: span.segments(offsets, lengths)

    def of(self, span):
        return self._lay_out()[1](span)

    def gather(self, contents):
        return sliding_window_view(contents.take(self.size), self.run)[self._lay_out()[0]]

    def scatter(self, values, over):
        result = over.take(self.size)
        sliding_window_view(result, self.run, writeable=True)[self._lay_out()[0]] = values.reshape(
            -1, self.run
        )
        return result


class Guarded:
    """Unregistered memory between two guards, for code that registers its tensors by itself."""

    def __init__(self, nbytes, name):
        self._whole, self._name = bare_tensor(Memory.HOST, nbytes + 2 * GUARD_BYTES), name
        self._whole[:] = GUARD
        self.bytes = self._whole[GUARD_BYTES:-GUARD_BYTES]

    def require_guards(self):
        for guard in (self._whole[:GUARD_BYTES], self._whole[-GUARD_BYTES:]):
            require(not difference(guard, GUARD), f"stray write: in a guard of {self._name}")


class Arena(Buffer):
    """A buffer that holds `contents` between rounds. Any other byte in it must come from a late write."""

    def __init__(self, endpoint, memory, size, rng):
        super().__init__(endpoint, memory, size)
        self._rng = rng
        self.refill()

    def refill(self):
        self.contents = random_contents(self._rng)
        self.fill(self.contents)

    def require_untouched(self):
        found = difference(self.tensor, self.contents)
        require(not found, f"late write: {found}")
        found = self.guard_damage()
        require(not found, f"stray write: {found}")


class Arenas:
    """One thread's arenas. Each stays idle for some rounds, and is checked before it is reused or closed."""

    def __init__(self, endpoint, rng):
        self._endpoint, self._rng = endpoint, rng
        self._kept = {}

    def take(self, memory: Memory, size):
        if arena := self._kept.get((memory, size)):
            arena.require_untouched()
        if arena is None or arena.region.closed:
            arena = self._kept[memory, size] = Arena(self._endpoint, memory, size, self._rng)
        return arena

    def close(self):
        while self._kept:
            _, arena = self._kept.popitem()
            arena.require_untouched()
            arena.region.close()
