"""Rings in shared memory, which carry small messages between ranks on one host.

A notification wakes two threads on its way. A message in a ring wakes none while the receiver is polling.

A rank's mailbox is one allocated region, with a ring for each neighbour. The region starts with 64-bit words:
whether the rank is asleep, how many messages each ring has been sent, and how many have been taken from each.
"""

from collections.abc import Callable

import crossdock
from crossdock._native import RemoteSpan
from crossdock.distributed._errors import GroupError

_SLOTS = 16
_SLOT_BYTES = 2048
_LENGTH_BYTES = 2
_WORD_BYTES = 8
_ASLEEP = 0
MAX_PAYLOAD_BYTES = _SLOT_BYTES - _LENGTH_BYTES


class _Layout:
    """Where things lie in a mailbox. Every rank of a group has as many neighbours, and so this layout."""

    def __init__(self, rings: int) -> None:
        self.sent = range(1, 1 + rings)  # These two ranges count words.
        self.taken = range(1 + rings, 1 + 2 * rings)
        self._slots_start = -(-self.taken.stop * _WORD_BYTES // _SLOT_BYTES) * _SLOT_BYTES
        self.nbytes = self.slot(rings, 0).start

    def slot(self, ring: int, number: int) -> slice:
        start = self._slots_start + (ring * _SLOTS + number % _SLOTS) * _SLOT_BYTES
        return slice(start, start + _SLOT_BYTES)


def _word(index: int) -> slice:
    return slice(index * _WORD_BYTES, (index + 1) * _WORD_BYTES)


class Mailbox:
    """This rank's own mailbox. One thread at a time may use it."""

    def __init__(self, endpoint: crossdock.Endpoint, rings: int) -> None:
        self._endpoint, self._layout = endpoint, _Layout(rings)
        self.region = endpoint.allocate(self._layout.nbytes)
        self._bytes = memoryview(self.region)
        self._words = self._bytes.cast("Q")
        self._sent = self._words[self._layout.sent.start : self._layout.sent.stop]
        self._sent_spans = [self.region[_word(index)] for index in self._layout.sent]
        self._read = [0] * rings

    def has_mail(self) -> bool:
        return self._sent.tolist() != self._read

    def set_asleep(self, asleep: bool) -> None:
        """While this is set, a sender follows each message with a wake-up."""
        self._words[_ASLEEP] = asleep

    def take(self) -> list[bytes]:
        """Returns the payloads that have arrived, in order for each ring."""
        payloads = []
        for ring, read in enumerate(self._read):
            if self._sent[ring] == read:
                continue
            sent = self._ordered_count(ring)
            if not 0 <= sent - read <= _SLOTS:
                raise GroupError("a mailbox of the group has a wrong count")
            for number in range(read, sent):
                slot = self._bytes[self._layout.slot(ring, number)]
                if (length := slot[0] | slot[1] << 8) > MAX_PAYLOAD_BYTES:
                    raise GroupError("a mailbox of the group has a message that is too long")
                payloads.append(slot[_LENGTH_BYTES : _LENGTH_BYTES + length].tobytes())
            self._read[ring] = sent
            if sent - self._words[taken := self._layout.taken[ring]] >= _SLOTS // 2:
                self._ordered_count(ring)
                self._words[taken] = sent
        return payloads

    def _ordered_count(self, ring: int) -> int:
        """Reads a count through the engine, whose locks keep the accesses before and after it in order."""
        return self._endpoint.wait_signal(self._sent_spans[ring], 0, 0)


class Outbox:
    """This rank's ring in a neighbour's mailbox. One thread at a time may use it."""

    def __init__(
        self,
        endpoint: crossdock.Endpoint,
        mailbox: RemoteSpan,
        ring: int,
        rings: int,
        source: crossdock.Span,
        source_bytes: memoryview,
        track: Callable[[crossdock.Transfer], object],
    ) -> None:
        """Payloads are copied from `source`, which has the length of a slot, and belongs to this outbox."""
        layout = _Layout(rings)
        self._endpoint, self._source, self._source_bytes, self._track = endpoint, source, source_bytes, track
        self._slots = [mailbox[layout.slot(ring, number)] for number in range(_SLOTS)]
        self._asleep, self._sent_word, self._taken_word = (
            mailbox[_word(index)] for index in (_ASLEEP, layout.sent[ring], layout.taken[ring])
        )
        self._sent = self._taken = 0
        # The ring is used only while the last access to it is known to have gone through a mapping.
        self._unconfirmed: crossdock.Transfer | None = endpoint.fetch_add(self._asleep, 0)
        track(self._unconfirmed)

    def put(self, payload: bytes) -> crossdock.Transfer | None:
        """Writes a payload to the ring. Returns None if there is no room, or the mailbox is not mapped."""
        if (last := self._unconfirmed) is not None:
            if not last.done() or last.error or last.path != "mapped":
                return None
            self._unconfirmed = None
        if self._sent - self._taken >= _SLOTS:
            self._taken = self._load(self._taken_word) or self._taken
            if self._sent - self._taken >= _SLOTS:
                return None
        self._source_bytes[: _LENGTH_BYTES + len(payload)] = (
            len(payload).to_bytes(_LENGTH_BYTES, "little") + payload
        )
        slot = self._slots[self._sent % _SLOTS]
        self._sent += 1
        write = self._endpoint.write(self._source, slot, signal=self._sent_word, after=False)
        if not write.done() or write.error:
            self._unconfirmed = write
            self._track(write)
        return write

    @property
    def is_confirmed(self) -> bool:
        """Whether the last payload is known to have arrived."""
        return self._unconfirmed is None

    def may_be_asleep(self) -> bool:
        """Whether the owner needs a wake-up to see the last payload."""
        return self._unconfirmed is not None or self._load(self._asleep) != 0

    def _load(self, word: RemoteSpan) -> int | None:
        """Returns None if the word can't be read at once."""
        load = self._endpoint.fetch_add(word, 0)
        if load.done() and not load.error:
            return load.wait()  # type: ignore[no-any-return]
        self._track(load)
        return None


def make_outboxes(
    endpoint: crossdock.Endpoint,
    rings: dict[int, tuple[RemoteSpan, int]],
    track: Callable[[crossdock.Transfer], object],
) -> dict[int, Outbox]:
    """`rings` has, for each neighbour, its mailbox and this rank's ring there."""
    sources = endpoint.allocate(max(len(rings), 1) * _SLOT_BYTES)
    outboxes = {}
    for index, (rank, (mailbox, ring)) in enumerate(rings.items()):
        part = slice(index * _SLOT_BYTES, (index + 1) * _SLOT_BYTES)
        outboxes[rank] = Outbox(
            endpoint, mailbox, ring, len(rings), sources[part], memoryview(sources)[part], track
        )
    return outboxes
