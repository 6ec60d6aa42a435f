"""A worker's running hand-offs by name, and the delivery of each message to the one that it is for."""

import crossdock
from crossdock.kv._errors import Aborted, copy_of
from crossdock.kv._heartbeats import HeartbeatMonitor
from crossdock.kv._messenger import Messenger
from crossdock.kv._offers import OpenOffers
from crossdock.kv._protocol import (
    Abort,
    Body,
    Claim,
    Decline,
    Hold,
    Offer,
    Refuse,
    SessionKey,
    ToOffers,
    Unclaim,
    decode_header,
    decode_packet,
)
from crossdock.kv._receiver import ReceiverState
from crossdock.kv._sender import SenderState
from crossdock.kv._session import PeerSession, RemoteWorker
from crossdock.kv._state import HandOffState
from crossdock.kv._unmatched import UnmatchedRequests, WaitingOffer


class Router:
    """Only the event loop's thread may use this."""

    def __init__(self, messenger: Messenger, heartbeats: HeartbeatMonitor, offers: OpenOffers) -> None:
        self.unmatched = UnmatchedRequests(messenger)
        self.offers = offers
        self.refusal: crossdock.Error | None = (
            None  # The answer to offers and claims while the worker sleeps.
        )
        self._messenger = messenger
        self._heartbeats = heartbeats
        # The sessions of the hand-offs that are not yet decided. A sender's key has one for each chunk.
        self._sessions: dict[SessionKey, dict[HandOffState, PeerSession]] = {}

    def check(self, state: HandOffState) -> crossdock.Error | None:
        """The error with which a new hand-off must fail because of its name, if any."""
        if isinstance(state, SenderState) and state.is_open:
            return self.offers.check(state)
        for session in state.sessions:
            other = next(reversed(self._sessions.get(session.key, {})), None)
            if other and not _is_later_chunk(state, other):
                return crossdock.Error(f"another hand-off named {state.request!r} is under way")
        return None

    def add_session(self, state: HandOffState, session: PeerSession) -> None:
        self._sessions.setdefault(session.key, {})[state] = session

    def match(self, state: HandOffState) -> None:
        """Gives a hand-off that has just started whatever the other side has left for it."""
        if isinstance(state, SenderState):
            if state.is_open:
                self.offers.add(state)
            return
        for session in state.sessions:
            if not state.running:
                return
            left = self.unmatched.take(session.key)
            if isinstance(left, crossdock.Error):
                session.finished = True
                raise copy_of(left)
            for peer, serial, offer in left:
                self._dispatch(peer, session.key, serial, offer)

    def on_decided(self, state: HandOffState) -> None:
        for session in state.sessions:
            del self._sessions[session.key][state]
            if not self._sessions[session.key]:
                del self._sessions[session.key]
        if isinstance(state, SenderState):
            self.offers.on_decided(state)
        elif isinstance(state, ReceiverState) and state.error:
            for session in state.sessions:
                self._fail_later_offers(state, session, state.error)

    def hold(self, request: str, senders: list[RemoteWorker], seconds: float) -> None:
        """Renews the leases of a request that is not yet being received."""
        for remote in senders:
            key = SessionKey(remote.id, request, sending=False)
            if self.unmatched.is_offered(key):
                self.unmatched.renew(key, seconds)
            elif self._heartbeats.probe(remote):
                self._messenger.tell(remote.peer, key, 0, Hold(seconds))

    def decline(self, request: str, senders: list[RemoteWorker]) -> None:
        for remote in senders:
            key = SessionKey(remote.id, request, sending=False)
            if not self.unmatched.is_offered(key) and self._heartbeats.probe(remote):
                self._messenger.tell(remote.peer, key, 0, Decline())
            self.unmatched.decline(key, Aborted(f"the request {request!r} was declined"))

    def on_notification(self, peer: crossdock.Peer, data: bytes) -> None:
        """Raises ValueError if the notification is malformed and belongs to no hand-off."""
        try:
            packet = decode_packet(data)
        except ValueError as error:
            # A hand-off that has lost a message would wait until its lease ran out, so fail it now.
            header = decode_header(data)
            for state, session in self._find(peer, header.key):
                if header.serial in session.serials:
                    state.fail(error)
                    return
            raise
        self._dispatch(peer, packet.key, packet.serial, packet.body)

    def _dispatch(self, peer: crossdock.Peer, key: SessionKey, serial: int, body: Body) -> None:
        """Gives a message to its hand-off. A late message for a hand-off that is over is dropped."""
        if isinstance(body, ToOffers):
            if isinstance(body, Claim) and self.refusal:
                self.offers.refuse(peer, key, serial, self.refusal)
            elif key.sending:
                self.offers.on_message(peer, key, serial, body)
            return
        for state, session in self._find(peer, key):
            if isinstance(body, Refuse):
                # What has arrived whole stays good, whatever becomes of the chunks that were not needed.
                if not key.sending and serial == state.serial and not session.finished:
                    state.decide(body.error(peer.name))
                return
            if (
                state.expects(session, serial, isinstance(body, Offer))
                if isinstance(state, ReceiverState)
                else serial == state.serial
            ):
                state.run_step(state.on_message, session, serial, body)
                return
        if isinstance(body, Offer) and not key.sending:
            self.unmatched.on_offer(key, WaitingOffer(peer, serial, body))
            if self.refusal and self.unmatched.is_offered(key):
                self.unmatched.decline(key, self.refusal)
        elif isinstance(body, Abort):
            self.unmatched.on_abort(key, serial, body.error(peer.name))

    def _find(self, peer: crossdock.Peer, key: SessionKey) -> list[tuple[HandOffState, PeerSession]]:
        found = list(self._sessions.get(key, {}).items())
        if found and found[0][1].remote.peer != peer:
            raise ValueError("it bears another worker's id")
        return found

    def _fail_later_offers(self, state: ReceiverState, session: PeerSession, error: crossdock.Error) -> None:
        if state.claim and not session.remote.closed:
            self._messenger.tell(session.remote.peer, session.key, state.serial, Unclaim(Abort.of(error)))
        if (latest := state.latest_offer(session)) is None:
            if not session.finished:
                self.unmatched.decline(session.key, error)
        elif state.has_more_chunks(latest) and not self.unmatched.is_offered(session.key):
            self.unmatched.answer_rest(session.key, latest, error)


def _is_later_chunk(state: HandOffState, other: HandOffState) -> bool:
    return (
        isinstance(state, SenderState) and isinstance(other, SenderState) and state.offer.follows(other.offer)
    )
