"""A prefill process writes one request's blocks into the slots that a decode process has set aside."""

import multiprocessing
from multiprocessing.connection import Connection

import crossdock
import numpy as np

BLOCK = 32768


def prefill(pipe: Connection) -> None:
    """The holder: writes its blocks 7, 3 and 40 through the ticket that comes down the pipe."""
    cache = np.repeat(np.arange(64, dtype=np.uint8), BLOCK)  # Every byte of block n is n.
    with crossdock.Endpoint("prefill", listen="127.0.0.1") as endpoint:
        source = endpoint.register(cache).blocks([7, 3, 40], BLOCK)
        transfer = endpoint.write(source, endpoint.open(pipe.recv_bytes()), notify=b"request-7")
        transfer.wait()
        print(f"sent {transfer.nbytes} bytes over {transfer.transport}")


def decode(pipe: Connection) -> None:
    """The owner: exports a ticket for three slots of its cache, and waits for the blocks."""
    with crossdock.Endpoint("decode", listen="127.0.0.1") as endpoint:
        cache, slots = endpoint.allocate(64 * BLOCK), [12, 0, 33]
        ticket = endpoint.export(cache.blocks(slots, BLOCK), access="w")
        pipe.send_bytes(ticket)  # A ticket is bytes, so any channel can carry it.
        (notification,) = endpoint.notifications(timeout=30)  # The notification arrives after the data.
        endpoint.revoke(ticket)  # From here on, no peer can write to those slots.
        blocks = np.asarray(cache).reshape(-1, BLOCK)[slots]
        request, sender = notification.payload.decode(), notification.peer.name
        print(f"{request} from {sender}: blocks {blocks[:, -1].tolist()}")


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=prefill, args=(theirs,))
    child.start()
    decode(ours)
    child.join()
