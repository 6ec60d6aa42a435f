"""A TCP relay that injects faults. Each fault affects the connections that exist, and no later one."""

import contextlib
import queue
import socket
import struct
import threading
import time

from harness.memory import KIB, MIB


def _spawn(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


class _Direction:
    """One direction of a connection. Like a network, it accepts all that is sent and may deliver it late."""

    def __init__(self, source, sink):
        self.flowing = threading.Event()
        self.flowing.set()
        self.pause = 0.0
        self.passes_close = True
        self.received = 0
        self.recording = bytearray()  # The first bytes that have come.
        self.damage_next = False
        self.backlog = queue.Queue()
        _spawn(self._receive, source)
        _spawn(self._send, sink)

    def _receive(self, source):
        with contextlib.suppress(OSError):
            while data := source.recv(64 * KIB):
                self.received += len(data)
                self.recording += data[: MIB - len(self.recording)]
                if self.damage_next and len(data) > KIB:
                    data, self.damage_next = data[:-100] + bytes([data[-100] ^ 1]) + data[-99:], False
                self.backlog.put(data)
        self.backlog.put(b"")

    def _send(self, sink):
        data = True
        while data:
            data = self.backlog.get()
            self.flowing.wait()
            if self.pause:
                time.sleep(self.pause)
            with contextlib.suppress(OSError):
                if data:
                    sink.sendall(data)
                elif self.passes_close:
                    sink.shutdown(socket.SHUT_RDWR)
            self.backlog.task_done()


class _Connection:
    def __init__(self, dialler, listener):
        self.ends = {"dialler": dialler, "listener": listener}
        for end in self.ends.values():
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.towards = {"listener": _Direction(dialler, listener), "dialler": _Direction(listener, dialler)}

    def reset(self, end):
        for direction in self.towards.values():
            direction.passes_close = False
        with contextlib.suppress(OSError):
            self.ends[end].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.ends[end].shutdown(socket.SHUT_RD)  # A thread blocked in recv would keep the socket open.
        self.ends[end].close()


class Relay:
    """Forwards connections from `address` to `target`.

    An `end` is "dialler" or "listener". `busiest_only` picks the connection that has carried the most bytes,
    which is a data connection.
    """

    def __init__(self, address, target):
        self._server = socket.create_server(address)
        self._connections = []
        self.address = self._server.getsockname()
        _spawn(self._accept, target)

    def _accept(self, target):
        with contextlib.suppress(OSError):
            while True:
                dialler, _ = self._server.accept()
                self._connections.append(_Connection(dialler, socket.create_connection(target)))

    def _directions(self, end, busiest_only=False):
        directions = [connection.towards[end] for connection in self._connections]
        return [max(directions, key=lambda direction: direction.received)] if busiest_only else directions

    def hold(self, end, busiest_only=False):
        """Holds back the data that is sent to that end."""
        for direction in self._directions(end, busiest_only):
            direction.flowing.clear()

    def release(self, end):
        """Returns once all the held data has been delivered or refused."""
        for direction in self._directions(end):
            direction.flowing.set()
        for direction in self._directions(end):
            direction.backlog.join()

    def slow_down(self, end, pause, busiest_only=False):
        """Waits `pause` seconds before forwarding each piece of up to 64 KiB."""
        for direction in self._directions(end, busiest_only):
            direction.pause = pause

    def recorded(self):
        """Returns the first MiB of each direction of each connection."""
        return b"".join(
            direction.recording for end in ("dialler", "listener") for direction in self._directions(end)
        )

    def damage(self, end):
        """Flips one bit in the next long piece that the busiest connection carries to that end."""
        self._directions(end, busiest_only=True)[0].damage_next = True

    def reset(self, end):
        """Resets that end's connections, and tells the other end nothing."""
        for connection in self._connections:
            connection.reset(end)

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        for end in ("dialler", "listener"):
            self.reset(end)
        for end in ("dialler", "listener"):
            self.release(end)
