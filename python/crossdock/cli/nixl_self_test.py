"""The self-test of `crossdock nixl install`, run as a program. Its argument is the name of NIXL's package.

Two agents in two processes read and write through NIXL's API. The status is 0 if the bytes are right.
"""

import importlib
import multiprocessing
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

HALF = 1 << 20


def _wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the other agent didn't answer")
        time.sleep(0.001)


def _make_agent(package: str, name: str) -> tuple[Any, Any]:
    nixl = importlib.import_module(package)
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    agent.create_backend("CROSSDOCK", {"listen": "127.0.0.1"})
    memory = np.random.default_rng().integers(256, size=2 * HALF, dtype=np.uint8)
    agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
    return agent, memory


def _run_second_agent(package: str, pipe: Connection) -> None:
    agent, memory = _make_agent(package, "second")
    pipe.send((agent.get_agent_metadata(), memory.ctypes.data))
    _wait_until(lambda: b"WRITE" in agent.get_new_notifs().get("first", []))
    pipe.send(memory)
    pipe.recv()


def main(package: str) -> None:
    pipe, child_pipe = multiprocessing.Pipe()
    second = multiprocessing.get_context("spawn").Process(
        target=_run_second_agent, args=(package, child_pipe), daemon=True
    )
    second.start()
    child_pipe.close()
    agent, memory = _make_agent(package, "first")
    metadata, base = pipe.recv()
    agent.add_remote_agent(metadata)
    for operation, offset in (("READ", 0), ("WRITE", HALF)):
        sides = [
            agent.get_xfer_descs([(start + offset, HALF, 0)], "DRAM") for start in (memory.ctypes.data, base)
        ]
        request = agent.initialize_xfer(operation, *sides, "second", operation.encode())
        agent.transfer(request)
        _wait_until(lambda: agent.check_xfer_state(request) == "DONE")  # noqa: B023
        request.release()
    if not np.array_equal(pipe.recv(), memory):
        raise SystemExit("the bytes differ")
    pipe.send(None)
    second.join()


if __name__ == "__main__":
    main(sys.argv[1])
