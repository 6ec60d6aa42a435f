"""`crossdock demo`."""

import contextlib
import json
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from crossdock import cli
from harness.waiting import eventually

from cli import reports

TOY = ["--random-weights", "--tokens=12"]
RESHARDINGS = [(*sizes, mode) for sizes in [(1, 3), (3, 1)] for mode in ("push", "pull")]
# The toy model has three KV heads. These are each rank's heads, by the number of ranks.
HEADS = {
    1: [[0, 1, 2]],
    2: [[0], [1, 2]],
    3: [[0], [1], [2]],
    5: [[0], [0], [1], [1], [2]],
    8: [[0], [0], [0], [1], [1], [1], [2], [2]],
}


def run_command(arguments, folder, inject_fault):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore SIGINT.
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)
    if inject_fault:
        inject_fault()
    sys.argv = ["crossdock", "demo", *arguments]
    cli.main()


class Demo:
    """One run of the command on the CPU. `inject_fault` is called first, in the command's process."""

    def __init__(self, context, folder, arguments, inject_fault):
        self._folder = folder
        self.process = context.Process(target=run_command, args=(arguments, folder, inject_fault))
        self.process.start()

    def ranks(self):
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, group, *_ = stat.read_text().rpartition(")")[2].split()
                if int(group) == self.process.pid != int(stat.parent.name) and state != "Z":
                    found.append(int(stat.parent.name))
        return found

    def finish(self, status=0):
        self.process.join()
        out, err = ((self._folder / name).read_text() for name in ("out", "err"))
        assert self.process.exitcode == status, err
        assert not self.ranks()
        return out, err


@pytest.fixture(scope="module")
def forkserver():
    """Importing torch and transformers takes seconds, so each run forks from a preloaded process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "crossdock.cli", "crossdock.cli.demo.model"])
    yield context
    multiprocessing.forkserver._forkserver._stop()


@pytest.fixture
def start(forkserver, tmp_path):
    demos = []

    def start(*arguments, inject_fault=None):
        demos.append(Demo(forkserver, tmp_path, ["--device=cpu", *arguments], inject_fault))
        return demos[-1]

    yield start
    for demo in demos:
        demo.process.kill()
        demo.process.join()


def sharding(prefill, decode, mode):
    return ["--json", f"--prefill-tp={prefill}", f"--decode-tp={decode}", f"--mode={mode}"]


def check_report(output, prefill, decode, mode, transport):
    report = json.loads(output)
    assert not reports.DEMO.missing_from(report)
    assert report["tokens"] == report["expected"]
    assert (len(report["tokens"]), report["mode"], report["transport"]) == (12, mode, transport)
    assert [rank["heads"] for rank in report["prefill"]] == HEADS[prefill]
    assert [rank["heads"] for rank in report["decode"]] == HEADS[decode]
    assert sum(rank["nbytes"] for rank in report["prefill"]) == report["nbytes"] > 0
    for field in ("axes", "block_tokens"):
        assert report["prefill"][0][field] != report["decode"][0][field]


@pytest.mark.parametrize(("prefill", "decode", "mode"), [*RESHARDINGS, (8, 2, "pull"), (2, 5, "push")])
def test_the_tokens_are_those_of_one_process_alone(start, prefill, decode, mode):
    output, _ = start(*TOY, *sharding(prefill, decode, mode)).finish()
    check_report(output, prefill, decode, mode, "shm")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("prefill", "decode", "mode", "transport"),
    [*((*case, "cuda_ipc") for case in RESHARDINGS), (1, 3, "push", "tcp")],
)
def test_the_tokens_are_the_same_on_the_gpu(prefill, decode, mode, transport):
    options = [*TOY, *sharding(prefill, decode, mode), *(["--transport=tcp"] if transport == "tcp" else [])]
    output = subprocess.check_output([sys.executable, "-m", "crossdock", "demo", *options], text=True)
    check_report(output, prefill, decode, mode, transport)
    assert json.loads(output)["device"] == "cuda:0"


@pytest.mark.timeout(600)  # The test may have to download the model.
@pytest.mark.slow
def test_the_real_model_decodes_from_three_shards(start):
    output, _ = start("--tokens=6", "--decode-tp=3").finish()
    assert "The 6 tokens equal those of one process alone." in output


def patch_loading(name, change):
    from crossdock.cli.demo.paged_cache import Shard

    load = Shard.load

    def patched(shard):
        layers = load(shard)
        if multiprocessing.current_process().name == name:
            change(layers)
        return layers

    Shard.load = patched


def misplace_a_block(layers):
    values = layers[0][1]
    values[:, :24] = values[:, 24:48]


def corrupt_decode_1():
    patch_loading("decode-1", misplace_a_block)


def kill_decode_1():
    patch_loading("decode-1", lambda layers: signal.raise_signal(signal.SIGKILL))


def signal_the_demo(number):
    patch_loading("decode-1", lambda layers: (os.kill(os.getppid(), number), signal.pause()))


def kill_prefill_1():
    from crossdock.cli.demo.paged_cache import Shard

    store = Shard.store

    def patched(shard, index, layer):
        if (multiprocessing.current_process().name, index) == ("prefill-1", 3):
            signal.raise_signal(signal.SIGKILL)
        store(shard, index, layer)

    Shard.store = patched


@pytest.mark.slow
def test_one_misplaced_block_of_one_head_fails_the_demo(start):
    output, _ = start("--random-weights", "--json", "--decode-tp=3", inject_fault=corrupt_decode_1).finish(
        status=1
    )
    assert json.loads(output)["matches"] is False


@pytest.mark.parametrize(
    ("options", "inject_fault", "words"),
    [
        (["--device=tpu"], None, "'tpu'"),
        (["--transport=pigeon"], None, "'pigeon'"),
        (["--decode-tp=4"], corrupt_decode_1, "decode-0 failed: the copy of head 0 at decode-1 differs"),
        (["--decode-tp=2"], kill_decode_1, "decode-1 ended with signal 9"),
        (["--prefill-tp=2"], kill_prefill_1, "prefill-1 ended with signal 9"),
    ],
)
@pytest.mark.slow
def test_a_failure_is_one_line_that_names_its_cause(start, options, inject_fault, words):
    _, errors = start(*TOY, *options, inject_fault=inject_fault).finish(status=1)
    (line,) = errors.splitlines()
    assert words in line


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_the_ranks_end_with_the_demo(start, number):
    demo = start(*TOY, "--decode-tp=2", inject_fault=partial(signal_the_demo, number))
    demo.process.join()
    assert demo.process.exitcode in (128 + number, -number)
    assert eventually(lambda: not demo.ranks())
