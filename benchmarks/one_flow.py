"""The two ends of one plain TCP flow. Each runs in a process of its own."""

import socket
import threading
import time


class FlowSink:
    """Accepts one connection, discards what arrives, and then closes it."""

    def __init__(self, host: str) -> None:
        self._server = socket.create_server((host, 0))
        self.address = self._server.getsockname()
        threading.Thread(target=self._discard, daemon=True).start()

    def _discard(self) -> None:
        buffer = bytearray(1 << 20)
        with self._server, self._server.accept()[0] as connection:
            while connection.recv_into(buffer):
                pass


def send_flow(address: tuple[str, int], nbytes: int) -> float:
    """Returns the seconds until the sink has all the bytes."""
    data, start = bytes(nbytes), time.perf_counter()
    with socket.create_connection(address) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
    return time.perf_counter() - start
