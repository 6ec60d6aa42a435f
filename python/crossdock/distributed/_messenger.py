"""Sends each data message by mailbox or by notification, and puts those that arrive back in order."""

import time

import crossdock
from crossdock.distributed._errors import GroupError
from crossdock.distributed._mailbox import MAX_PAYLOAD_BYTES, make_outboxes
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import PREFIX, DataMessage, Eager, GroupMessage, pack, unpack
from crossdock.distributed._routing import neighbours

# A caller polls for this long before it sleeps. That outlasts a sleeping neighbour's wake-up, so two ranks
# that answer each other both get back to polling.
_POLL_SECONDS = 300e-6
# Notifications are checked once in this many polls of the mailbox. The check lets other threads run.
_POLLS_PER_CHECK = range(32)


class Messenger:
    """One thread at a time may use a messenger."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._endpoint, self._mailbox = membership, membership.endpoint, membership.mailbox
        rings = {
            rank: (membership.mailbox_of(rank), neighbours(rank, membership.size).index(membership.rank))
            for rank in membership.neighbours
        }
        self._outboxes = make_outboxes(self._endpoint, rings, membership.track)
        # Polling pays only while small tensors keep coming. Otherwise it slows the engine's threads.
        self._has_had_mail = self._expects_mail = False
        self._sent = [0] * membership.size
        self._received = [0] * membership.size
        self._early: dict[tuple[int, int], DataMessage] = {}  # The key is a sender and a number.

    def send(self, rank: int, message: DataMessage) -> crossdock.Transfer | None:
        """Returns the message's transfer, or None if the message has already arrived."""
        message.number = self._sent[rank]
        self._sent[rank] += 1
        payload, outbox = pack(message), self._outboxes.get(rank)
        if not outbox or len(payload) > MAX_PAYLOAD_BYTES or (write := outbox.put(payload)) is None:
            return self._membership.notify(rank, payload)
        if outbox.may_be_asleep():
            self._membership.notify(rank, PREFIX, after=[write])
        return None if outbox.is_confirmed else write

    def receive(self, timeout: float, polls: bool) -> tuple[list[GroupMessage], bool]:
        """Returns the messages that have arrived, and whether a wake-up has. Waits `timeout` for either."""
        notifications = self._poll(min(timeout, _POLL_SECONDS) if polls else 0.0)
        if timeout and not notifications and not self._mailbox.has_mail():
            notifications = self._sleep(timeout)
        return self._unpack(notifications)

    def poll(self) -> list[GroupMessage]:
        """Returns the messages that have arrived. It may poll for one, but never sleeps."""
        return self._unpack(self._poll(_POLL_SECONDS))[0]

    def _poll(self, seconds: float) -> list[crossdock.Notification]:
        """Returns once there is mail or a notification, or the time is up."""
        has_mail, take = self._mailbox.has_mail, self._endpoint.notifications
        notifications = take(0, PREFIX)
        if seconds and self._expects_mail:
            until = time.monotonic() + seconds
            while not notifications and time.monotonic() < until:
                for _ in _POLLS_PER_CHECK:
                    if has_mail():
                        return notifications
                notifications = take(0, PREFIX)
        return notifications

    def _sleep(self, timeout: float) -> list[crossdock.Notification]:
        # A sender writes and then reads the flag. Here the order is the reverse, so one sees the other.
        take = self._endpoint.notifications
        self._mailbox.set_asleep(True)
        try:
            return take(0, PREFIX) or take(0 if self._mailbox.has_mail() else timeout, PREFIX)
        finally:
            self._mailbox.set_asleep(False)

    def _unpack(self, notifications: list[crossdock.Notification]) -> tuple[list[GroupMessage], bool]:
        payloads = [notification.payload for notification in notifications] if notifications else []
        # The mailbox is read last, so that it has all that a rank sent before its `Leave`.
        if self._mailbox.has_mail():
            self._has_had_mail = True
            payloads += self._mailbox.take()
        messages: list[GroupMessage] = []
        woken = False
        for payload in payloads:
            if payload == PREFIX:
                woken = True
            elif isinstance(message := unpack(payload, self._membership.size), DataMessage):
                self._put_in_order(message, messages)
                is_small = isinstance(message, Eager) and len(payload) <= MAX_PAYLOAD_BYTES
                self._expects_mail = is_small and self._has_had_mail
            else:
                messages.append(message)
        return messages, woken

    def _put_in_order(self, message: DataMessage, ready: list[GroupMessage]) -> None:
        sender = message.sender
        number = self._received[sender]
        if message.number != number:
            if (
                message.number < number
                or self._early.setdefault((sender, message.number), message) is not message
            ):
                raise GroupError("a message of the group has come twice")
            return
        if not number:
            self._membership.open(sender)  # This rank will then tell the sender when it leaves.
        ready.append(message)
        number += 1
        while self._early and (early := self._early.pop((sender, number), None)):
            ready.append(early)
            number += 1
        self._received[sender] = number
