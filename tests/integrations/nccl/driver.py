"""One rank, which calls the plugin as NCCL does. It runs in a helper process.

NCCL's service thread sets up and closes all connections, and never waits for one. Its progress thread takes
turns at all operations. Each end of a connection has one buffer for each protocol, which is a ring of eight
steps. An operation here also does the GPU's part: it fills the steps, or checks them.
"""

import collections
import contextlib
import enum
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from crossdock import _native
from harness.memory import GUARD, GUARD_BYTES, KIB, MIB, RandomBytes, difference
from harness.waiting import MAX_WAIT

from integrations.nccl import library
from integrations.nccl.library import Failure, Library

STEPS = 8
EMPTY = 0xEE


class Protocol(enum.Enum):
    """The default size of each protocol's buffer, in the order in which NCCL registers them."""

    LL = 512 * KIB
    LL128 = 4800 * KIB
    SIMPLE = 4 * MIB

    @property
    def step_bytes(self):
        return self.value // STEPS


@functools.cache
def random_pool():
    return RandomBytes(1).take(2 * MIB)


def message(protocol, step, nbytes):
    """Returns the bytes of one step. LL ends each 8 bytes with a flag, and LL128 each 128."""
    start = step * 7919 % MIB
    contents = random_pool()[start : start + nbytes].copy()
    if protocol is Protocol.LL:
        contents.view(np.uint32)[1::2] = step + 1
    elif protocol is Protocol.LL128:
        contents.view(np.uint64)[15::16] = step + 1
    return contents


def poll(function):
    """Repeats the function until it returns anything but None. NCCL spins, but the tests share few cores."""
    deadline = time.monotonic() + 3 * MAX_WAIT
    while (result := function()) is None:
        assert time.monotonic() < deadline, "the plugin neither finished nor failed"
        time.sleep(0.001)
    return result


def buffer_between_guards(nbytes):
    whole = np.full(nbytes + 2 * GUARD_BYTES, GUARD, np.uint8)
    whole[GUARD_BYTES:-GUARD_BYTES] = EMPTY
    return whole[GUARD_BYTES:-GUARD_BYTES]


class End:
    """One end of a connection. It may share another end's buffers, as point-to-point connections do."""

    def __init__(self, plugin, comm, sends, protocols, sharing=None):
        self.plugin, self.comm, self.sends = plugin, comm, sends
        self.buffers = (
            sharing.buffers if sharing else {each: buffer_between_guards(each.value) for each in protocols}
        )
        self.registrations = {
            protocol: plugin.register(comm, buffer.ctypes.data, buffer.nbytes)
            for protocol, buffer in self.buffers.items()
        }
        self.step = 0

    def post(self, nbytes, offset=0, protocol=Protocol.SIMPLE):
        """Posts a send or a receive. Returns the request, or None if the plugin declines."""
        post = self.plugin.send if self.sends else self.plugin.receive
        address = self.buffers[protocol].ctypes.data + offset
        return post(self.comm, address, nbytes, self.registrations[protocol])

    def fill(self, contents, offset=0, protocol=Protocol.SIMPLE):
        self.buffers[protocol][offset : offset + len(contents)] = contents

    def read(self, nbytes, offset=0, protocol=Protocol.SIMPLE):
        return self.buffers[protocol][offset : offset + nbytes].copy()

    def operation(self, protocol, sizes):
        """Moves messages of these sizes. Each `next` takes a turn, and yields whether it did anything."""
        # A ring of the protocol Simple moves two steps at once.
        stride = 2 if max(sizes) > protocol.step_bytes else 1
        self.step += self.step % stride
        waiting, posted = collections.deque(sizes), collections.deque()
        while waiting or posted:
            if waiting and len(posted) < STEPS // stride:
                offset = self.step % STEPS * protocol.step_bytes
                contents = message(protocol, self.step, waiting[0])
                if self.sends:
                    self.fill(contents, offset, protocol)
                nbytes = len(contents) if self.sends else stride * protocol.step_bytes
                if request := self.post(nbytes, offset, protocol):
                    posted.append((request, offset, contents))
                    waiting.popleft()
                    self.step += stride
                    yield True
                    continue
            request, offset, contents = posted[0]
            nbytes = self.plugin.test(request)
            if nbytes is not None:
                posted.popleft()
                assert nbytes == len(contents)
                assert not difference(self.buffers[protocol][offset : offset + nbytes], contents)
            yield nbytes is not None

    def close(self):
        """NCCL closes in this way whether or not requests are open, and then frees the buffers."""
        for registration in self.registrations.values():
            self.plugin.call("deregMr", self.comm, registration)
        self.plugin.call("closeSend" if self.sends else "closeRecv", self.comm)
        for buffer in self.buffers.values():
            for guard in buffer.base[:GUARD_BYTES], buffer.base[-GUARD_BYTES:]:
                assert not difference(guard, GUARD)


class Rank:
    def __init__(self, path, environment):
        os.environ.update(environment)
        self._service = ThreadPoolExecutor(1)
        self._listeners = []
        self._load(path)

    def _load(self, path):
        self.plugin = Library(path)
        assert self.plugin.devices() == 1

    def _serve(self, function, *arguments):
        return self._service.submit(function, *arguments).result()

    def reload(self, path):
        self.plugin.unload()
        self._load(path)

    def listen(self, count):
        """Returns the handles. The next `set_up` accepts on these listeners."""
        made = [self._serve(self.plugin.listen) for _ in range(count)]
        self._listeners += [listener for listener, _ in made]
        return [handle for _, handle in made]

    def stop_listening(self):
        while self._listeners:
            self._serve(self.plugin.call, "closeListen", self._listeners.pop())

    def set_up(self, handles, protocols=(Protocol.SIMPLE,), sharing=None):
        """Returns a sender for each handle, and a receiver for each listener."""
        attempts = [functools.partial(self.plugin.connect, handle) for handle in handles]
        attempts += [functools.partial(self.plugin.accept, listener) for listener in self._listeners]
        comms = [None] * len(attempts)

        def try_each():
            comms[:] = [comm or attempt() for comm, attempt in zip(comms, attempts, strict=True)]
            return comms if all(comms) else None

        self._serve(poll, try_each)
        self.stop_listening()
        ends = [
            self._serve(End, self.plugin, comm, index < len(handles), protocols, sharing)
            for index, comm in enumerate(comms)
        ]
        return ends[: len(handles)], ends[len(handles) :]

    def progress(self, ends, protocol, sizes):
        """Runs the same operation on each end, to its finish."""
        active = [end.operation(protocol, sizes) for end in ends]

        def turns_until_idle():
            while active:
                outcomes = [next(operation, None) for operation in active]
                active[:] = [each for each, did in zip(active, outcomes, strict=True) if did is not None]
                if active and not any(outcomes):
                    return None
            return True

        poll(turns_until_idle)

    def wait(self, requests):
        """Returns the requests' sizes."""
        return [poll(functools.partial(self.plugin.test, request)) for request in requests]

    def outcomes(self, requests):
        """Tests the requests in turns. Returns the size or the Failure of each."""
        ended = {}

        def test_each():
            for request in set(requests) - set(ended):
                try:
                    if (nbytes := self.plugin.test(request)) is not None:
                        ended[request] = nbytes
                except Failure as failure:
                    ended[request] = failure
            return [ended[request] for request in requests] if len(ended) == len(requests) else None

        return poll(test_each)

    def close(self, ends):
        with contextlib.ExitStack() as stack:
            for end in ends:
                stack.callback(self._serve, end.close)

    def stats(self):
        """Returns the counters of the plugin's endpoints."""
        return [stats for stats in _native.all_stats() if stats["name"] == f"nccl-{os.getpid()}"]

    def bytes_read(self, transport):
        return self.stats()[0]["transports"][transport]["bytes_read"]

    def logged(self):
        return library.lines
