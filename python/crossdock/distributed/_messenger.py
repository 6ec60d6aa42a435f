"""Sends each message by mailbox or by notification, and puts those that arrive back in order."""

import time
from collections.abc import Iterable

import crossdock
from crossdock._native import Mailbox
from crossdock.distributed._errors import GroupError
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import PREFIX, DataMessage, Eager, GroupMessage, InSlot, pack, unpack
from crossdock.distributed._operation import Transfers

# A caller polls for this long before it sleeps. That outlasts a sleeping neighbour's wake-up, so two ranks
# that answer each other both get back to polling.
_POLL_SECONDS = 300e-6
# This outlasts a neighbour's read of most CUDA tensors.
_GPU_POLL_SECONDS = 1e-3
# Notifications are checked at this interval while the mailbox is polled. It is long enough for the poll to
# yield its processor, which the other rank may need.
_CHECK_SECONDS = 60e-6


class Messenger:
    """One thread at a time may use a messenger."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._endpoint, self._mailbox = membership, membership.endpoint, membership.mailbox
        # Polling pays only while small tensors keep coming. Otherwise it slows the engine's threads.
        self._expects_mail = False
        self._has_had_mail = False
        self._sent, self._received = membership.sent, membership.received
        self._early: dict[tuple[int, int], DataMessage] = {}  # The key is a sender and a number.

    def send(
        self, rank: int, message: DataMessage, after: crossdock.Transfer | None = None
    ) -> crossdock.Transfer | None:
        """Numbers a data message, and posts it."""
        message.number = self._sent[rank]
        self._sent[rank] += 1
        return self.post(rank, message, after)

    def post(
        self, rank: int, message: GroupMessage, after: crossdock.Transfer | None
    ) -> crossdock.Transfer | None:
        """Returns the message's transfer, or None if the message has already arrived.

        With `after`, the message is sent only once that transfer has succeeded.
        """
        payload, ring = pack(message), self._membership.rings.get(rank)
        if after or ring is None or not self._mailbox.put(ring, payload):
            return self._membership.notify(rank, payload, [after] if after else ())
        return self._mailbox.unconfirmed(ring)

    def unconfirmed(self, neighbours: Iterable[int]) -> Transfers:
        """Returns the writes of the last messages to these mailboxes that are not known to have arrived."""
        writes = ((rank, self._mailbox.unconfirmed(self._membership.rings[rank])) for rank in neighbours)
        return [(rank, write) for rank, write in writes if write]

    def holds_no_message(self) -> bool:
        return not self._early

    def receive(self, timeout: float, polls: bool, on_gpu: bool) -> tuple[list[GroupMessage], bool]:
        """Returns the messages that have arrived, and whether a wake-up has. Waits `timeout` for either.

        With `polls`, the wait begins by polling if small tensors keep coming. With `on_gpu`, it always does.
        """
        seconds = _GPU_POLL_SECONDS if on_gpu else _POLL_SECONDS if polls and self._expects_mail else 0.0
        notifications = self._poll(min(timeout, seconds))
        if timeout and not notifications and not self._mailbox.has_mail():
            notifications = self._sleep(timeout)
        return self._unpack(notifications)

    def poll(self, seconds: float) -> list[GroupMessage]:
        """Returns the messages that have arrived. It may poll for one, but never sleeps."""
        notifications = self._poll(seconds)
        return self._unpack(notifications)[0] if notifications or self._mailbox.has_mail() else []

    def _poll(self, seconds: float) -> list[crossdock.Notification]:
        """Returns once there is mail or a notification, or the time is up."""
        await_mail, take = self._mailbox.await_mail, self._endpoint.notifications
        notifications = take(0, PREFIX)
        if seconds and self._has_had_mail:
            until = time.monotonic() + seconds
            while not notifications and time.monotonic() < until and not await_mail(_CHECK_SECONDS):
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
                fits = len(payload) <= Mailbox.MAX_PAYLOAD_BYTES
                self._expects_mail = fits and isinstance(message, Eager | InSlot)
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
