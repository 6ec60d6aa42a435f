"""The endpoints that `benchmarks.compression` times."""

import os
import time
from typing import Any

from harness.cluster import grant

SETTINGS = PLAIN, DEFAULT = "off", "default"


def seconds_of(call: Any, source: Any, target: Any, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call(source, target).wait()
    return time.perf_counter() - start


class Ends:
    """A new holder and owner for each of SETTINGS. The sender holds the values.

    Both pairs use the same two processes and the same memory, and each process has half of the cores. The
    places of threads and pages would otherwise move a rate by a tenth.
    """

    def __init__(self, cluster: Any, action: str, values: Any, encrypt: str = "default") -> None:
        def variables(setting: str) -> dict[str, str]:
            return {"CROSSDOCK_COMPRESS": setting, "CROSSDOCK_ENCRYPT": encrypt}

        self._values, self._writes = values, action == "write"
        processes, cores = [cluster.process(side=side) for side in (0, 1)], sorted(os.sched_getaffinity(0))
        for side, process in enumerate(processes):
            os.sched_setaffinity(process.pid, cores[side::2] or cores)
        holder = cluster.holder(process=processes[0], environment=variables(PLAIN))
        owner = cluster.owner(process=processes[1], environment=variables(PLAIN))
        pair = grant(holder, owner, len(values), **{"local" if self._writes else "owned": values})
        self._target = pair.owned if self._writes else pair.local
        self._pairs = {PLAIN: (holder, pair.local.span, pair.remote)}
        holder = cluster.holder(process=holder.process, environment=variables(DEFAULT))
        owner = cluster.owner(process=owner.process, environment=variables(DEFAULT))
        remote = holder.open(owner.export(pair.owned.tensor))
        self._pairs[DEFAULT] = holder, holder.register(pair.local.tensor), remote

    def seconds(self, setting: str, repeats: int = 1) -> float:
        holder, local, remote = self._pairs[setting]
        arguments = (holder.write, local, remote) if self._writes else (holder.read, remote, local)
        return float(holder.run(seconds_of, *arguments, repeats))

    def compressed_share(self) -> float:
        counts = self._pairs[DEFAULT][0].stats()["transports"]["tcp"]
        return float(counts["compression"]["bytes"] / (counts["bytes_written"] + counts["bytes_read"]))

    def verify(self) -> None:
        self._target.fill(0)
        self.seconds(DEFAULT)
        if self._target.differs_from(self._values):
            raise RuntimeError("the values have changed on their way")
