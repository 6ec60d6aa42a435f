"""Scripts of calls, which the same tests give to the CPU's threads, to CUDA's groups and to Triton."""

import ctypes
import threading
from typing import NamedTuple

import numpy as np
from crossdock.device import DeviceChannel
from harness.memory import address_of
from harness.waiting import MAX_WAIT

GROUP_SIZES = {"thread": 1, "warp": 32, "block": 0}


class Step(NamedTuple):
    """As in script.cu. `patience` is in nanoseconds, and 0 asks for the channel's timeout."""

    operation: int
    peer: int = 0
    source: int = 0
    target: int = 0
    nbytes: int = 0
    signal: int = 0
    value: int = 0
    patience: int = 0
    succeeded: int = -1


def put(source, target, nbytes, peer=0):
    return Step(0, peer, source, target, nbytes)


def put_signal(source, target, nbytes, signal=0, add=1):
    return Step(1, 0, source, target, nbytes, signal, add)


def wait(signal, value, patience=0):
    return Step(2, signal=signal, value=value, patience=patience)


def flush(patience=0):
    return Step(3, patience=patience)


def put_until_refused(nbytes):
    return Step(4, nbytes=nbytes, patience=int(MAX_WAIT * 1e9))


def copy(source, target, nbytes):
    """Plain loads and stores within the channel's buffer."""
    return Step(5, 0, source, target, nbytes)


class Runner:
    """A device channel in a helper process, and the threads or the kernel that use it."""

    def __init__(self, endpoint, buffer, group, library, **options):
        self.channel = DeviceChannel(endpoint, buffer.tensor, **options)
        self._handle, self._buffer, self._group = self.channel.handle, buffer.tensor, group
        self._run = library and ctypes.CDLL(library).run
        # The first launch loads the kernel, which must not happen while another one waits.
        self.run([[copy(0, 0, 0)]])

    def start(self, scripts):
        """Starts one group for each script. The scripts have equal lengths."""
        self._scripts, self._threads = np.array(scripts, np.int64), []
        count, steps, _ = self._scripts.shape
        memory = [ctypes.c_void_p(address_of(each)) for each in (self._handle, self._buffer)]
        if self._group == "cpu":
            for script in self._scripts:
                arguments = *memory, ctypes.c_void_p(address_of(script)), steps
                self._threads.append(threading.Thread(target=self._run, args=arguments))
                self._threads[-1].start()
            return
        import torch

        self._scripts = torch.from_numpy(self._scripts).cuda()
        if self._group == "triton":
            from device.script_triton import run_scripts

            run_scripts[(count,)](self._handle, self._buffer, self._scripts, steps)
        else:
            there = ctypes.c_void_p(address_of(self._scripts))
            assert self._run(GROUP_SIZES[self._group], *memory, there, count, steps) == 0

    def finish(self):
        """Returns what each step of each script has returned."""
        for thread in self._threads:
            thread.join()
        if self._group != "cpu":
            import torch

            torch.cuda.synchronize()  # A blocking copy behind the kernel would hold up staging.
        return self._scripts[:, :, -1].tolist()

    def run(self, scripts):
        self.start(scripts)
        return self.finish()
