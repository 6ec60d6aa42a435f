"""Runs PyTorch's own tests of `torch.distributed` on the backend, with CPU tensors: `make test-torch-suite`.

The suite picks its tests by the backend's name when it is imported. It is therefore imported as Gloo's, and
given our name afterwards. torch is imported once, and each test forks its ranks.
"""

import argparse
import collections
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

RANKS, MORE_RANKS = 3, 8  # A few tests ask for more.
TEST_SECONDS = 120
# `dist.monitored_barrier` raises this for any backend of another name, before it reaches the backend.
GLOO_ONLY = "monitored_barrier is only implemented for GLOO backend"

os.environ.update(
    BACKEND="gloo",
    WORLD_SIZE=str(RANKS),
    INIT_METHOD="file://",
    CUDA_VISIBLE_DEVICES="",
    CROSSDOCK_LISTEN="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
)

import crossdock.distributed  # noqa: E402, F401
import torch._dynamo  # noqa: E402, F401 - every test with an optimizer would import it again
from torch.testing._internal.common_distributed import TEST_SKIPS  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

SKIP_CODES = {skip.exit_code for skip in TEST_SKIPS.values()}
FORK = multiprocessing.get_context("fork")


class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def _test_accumulate_gradients_no_sync(self, *args, **kwargs):
        """This test builds a CPU model only under Gloo's name. Its group, the default one, stays ours."""
        with mock.patch.object(suite, "BACKEND", "gloo"):
            super()._test_accumulate_gradients_no_sync(*args, **kwargs)


def run_rank(name, backend, rank, size, folder):
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    suite.BACKEND, suite.INIT_METHOD = backend, f"file://{folder}/second-store"
    os.environ.update(
        BACKEND=backend, INIT_METHOD=suite.INIT_METHOD, TEMP_DIR=str(folder), WORLD_SIZE=str(size)
    )
    ours, _theirs = FORK.Pipe()  # The suite sends its errors here too, but the log has them.
    Suite._run(rank, name, str(folder / "store"), ours)


def run_test(name, backend, size=RANKS):
    """Returns "passed", "skipped" or "failed", and what the ranks printed."""
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        for part in ("barrier", "test_dir"):
            (folder / part).mkdir()
        ranks = [
            FORK.Process(target=run_rank, args=(name, backend, rank, size, folder)) for rank in range(size)
        ]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + TEST_SECONDS
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            if any(rank.exitcode for rank in ranks) or time.monotonic() > deadline:
                break
            multiprocessing.connection.wait(running, 1)
        codes = {rank.exitcode for rank in ranks}
        for rank in ranks:
            rank.kill()
            rank.join()
        log = (folder / "log").read_text(errors="replace")
    if TEST_SKIPS["small_worldsize"].exit_code in codes and size < MORE_RANKS:
        return run_test(name, backend, MORE_RANKS)
    if codes == {0}:
        return "passed", log
    return "skipped" if codes & SKIP_CODES and codes <= SKIP_CODES | {0, None} else "failed", log


def judge(name):
    outcome, log = run_test(name, "crossdock")
    if outcome != "failed":
        return outcome
    if GLOO_ONLY in log:
        return "refused by torch for any backend but Gloo"
    if run_test(name, "gloo")[0] != "passed":
        return "failed on Gloo too"
    print(log)
    return "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="runs only the tests whose names match")
    pattern = parser.parse_args().pattern
    counts = collections.Counter()
    for name in dir(Suite):
        if not name.startswith("test_") or not re.search(pattern, name):
            continue
        outcome = "skipped" if getattr(getattr(Suite, name), "__unittest_skip__", False) else judge(name)
        counts[outcome] += 1
        if outcome != "skipped":
            print(f"{name}: {outcome}", flush=True)
    print("; ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return 1 if counts["failed"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
