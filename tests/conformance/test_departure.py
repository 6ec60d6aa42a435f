"""A transfer that a peer has acted on succeeds, however soon afterwards that peer closes its endpoint.

A notification succeeds even if the peer just exits.

Each case is a race, so it is run many times, with a forked process as the peer.
"""

import os
import subprocess
import sys

import crossdock
import numpy  # noqa: F401  (or else each child would import it)
import pytest

ROUNDS = 120


def new_endpoint():
    return crossdock.Endpoint(listen="127.0.0.1", transports=["shm"])


def leave_at_once(sign, leaving, their_ticket, out):
    endpoint = new_endpoint()
    word = endpoint.allocate(8)
    os.write(out, endpoint.export(word))
    # Both sides dial at about the same time, which usually leaves them with two control connections.
    with endpoint.open(their_ticket):
        if sign == "signal":
            endpoint.wait_signal(word, 1, timeout=60)
        else:
            endpoint.notifications(60, b"last")
    if leaving == "close":
        endpoint.close()
    os._exit(0)


def race(sign, leaving):
    for _ in range(ROUNDS):
        ticket_in, ticket_out = os.pipe()
        reply_in, reply_out = os.pipe()
        if (child := os.fork()) == 0:
            leave_at_once(sign, leaving, os.read(ticket_in, 4096), reply_out)
        with new_endpoint() as endpoint:
            os.write(ticket_out, endpoint.export({}))
            remote = endpoint.open(os.read(reply_in, 4096))
            endpoint.notify(remote.peer, b"first").wait()
            (
                endpoint.fetch_add(remote, 1) if sign == "signal" else endpoint.notify(remote.peer, b"last")
            ).wait()
        assert os.waitpid(child, 0)[1] == 0
        for descriptor in (ticket_in, ticket_out, reply_in, reply_out):
            os.close(descriptor)


@pytest.mark.parametrize(
    ("sign", "leaving"), [("notification", "exit"), ("notification", "close"), ("signal", "close")]
)
def test_what_made_the_peer_leave_has_succeeded(sign, leaving):
    # In a process of its own, because forking pytest's would be slow.
    subprocess.run([sys.executable, __file__, sign, leaving], check=True)


if __name__ == "__main__":
    race(*sys.argv[1:])
