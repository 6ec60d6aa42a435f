"""The problems that `crossdock.info()` finds in a machine's set-up. Most cases use a made-up file tree."""

import json
import resource
import subprocess
import sys

import pytest
from crossdock._diagnosis import diagnose
from harness.in_helper import forbid_cross_memory_calls

NIC = {"sys/class/infiniband_verbs/uverbs0/dev": "", "dev/infiniband/uverbs0": ""}
GPU = {"sys/bus/pci/devices/0/vendor": "0x10de", "sys/bus/pci/devices/0/class": "0x030200"}
DRIVER = {"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module", "dev/nvidiactl": ""}
SCOPE = "proc/sys/kernel/yama/ptrace_scope"
PRIVILEGED = {"proc/self/status": "Name:\tx\nCapEff:\t0000000000084000"}  # CAP_IPC_LOCK and CAP_SYS_PTRACE.


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({SCOPE: "0"}, {}),
        ({SCOPE: "1"}, {"ptrace_scope": "sysctl kernel.yama.ptrace_scope=0"}),
        ({SCOPE: "2"} | PRIVILEGED, {}),
        ({SCOPE: "3"} | PRIVILEGED, {"ptrace_scope": "restart"}),
        (NIC, {"memlock": "ulimit -l unlimited"}),
        (NIC | PRIVILEGED | {"dev/infiniband/uverbs0": None}, {"rdma_devices": "--device /dev/infiniband"}),
        (GPU, {"gpu_devices": "driver"}),
        (GPU | DRIVER | {"dev/nvidiactl": None}, {"gpu_devices": "--gpus all"}),
        (GPU | DRIVER, {}),
        (NIC | DRIVER | PRIVILEGED, {"peermem": "modprobe nvidia-peermem"}),
        (NIC | DRIVER | PRIVILEGED | {"sys/module/nvidia_peermem/refcnt": "0"}, {}),
        (
            NIC
            | DRIVER
            | PRIVILEGED
            | {"proc/driver/nvidia/version": "NVIDIA UNIX Open Kernel Module for x86_64"},
            {},
        ),
    ],
)
def test_each_problem_is_found_and_comes_with_its_remedy(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    for name, text in files.items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    found = {problem.name: problem.remedy for problem in diagnose(tmp_path) if problem.name != "seccomp"}
    assert found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items())


def test_the_command_reports_a_real_seccomp_filter():
    command = [sys.executable, "-m", "crossdock", "info"]
    problems = json.loads(
        subprocess.check_output([*command, "--json"], preexec_fn=forbid_cross_memory_calls)
    )["problems"]
    assert "seccomp" in [problem["name"] for problem in problems]
    assert b"SYS_PTRACE" in subprocess.check_output(command, preexec_fn=forbid_cross_memory_calls)
