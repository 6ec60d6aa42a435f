"""Runs the scripts of scripts.py as a Triton kernel, with one program for each."""

import triton
import triton.language as tl
from crossdock.device import triton as device


@triton.jit(do_not_specialize=["steps"], do_not_specialize_on_alignment=["buffer"])
def run_scripts(handle, buffer, scripts, steps):
    for index in range(steps):
        step = scripts + (tl.program_id(0) * steps + index) * 9
        operation, peer, source, target = (
            tl.load(step),
            tl.load(step + 1),
            tl.load(step + 2),
            tl.load(step + 3),
        )
        nbytes, signal, value = tl.load(step + 4), tl.load(step + 5), tl.load(step + 6)
        patience = tl.load(step + 7).to(tl.uint64)
        deadline = tl.where(patience == 0, patience, device.now() + patience)
        succeeded = tl.cast(1, tl.int1)
        if operation == 0:
            succeeded = device.put(handle, peer, source, target, nbytes)
        elif operation == 1:
            succeeded = device.put_signal(handle, peer, source, target, nbytes, signal, value)
        elif operation == 2:
            succeeded = device.wait(handle, signal, value, deadline)
        elif operation == 3:
            succeeded = device.flush(handle, deadline)
        elif operation == 4:
            # The threads' clocks differ, so a count ends this loop, of puts that take at least a microsecond.
            left = patience // 1000
            while succeeded & (left > 0):
                succeeded = device.put_signal(handle, peer, source, target, nbytes, signal)
                left -= 1
        else:
            for first in range(0, nbytes, 512):
                at = first + tl.arange(0, 512)
                tl.store(buffer + target + at, tl.load(buffer + source + at, at < nbytes), at < nbytes)
        tl.store(step + 8, succeeded.to(tl.int64))


@triton.jit
def multiply_as_tiles_arrive(handle, tiles, out, count, waits: tl.constexpr):
    """A loop of loads for a product, which Triton pipelines if it may."""
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for index in range(count):
        if waits:
            device.wait(handle, 0, index + 1)
        total = tl.dot(tl.load(tiles + index * 4096 + square), tl.load(tiles + count * 4096 + square), total)
    tl.store(out + square, total)
