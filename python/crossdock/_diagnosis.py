"""`crossdock.info()`, and the common problems that it looks for in a machine's set-up."""

import contextlib
import ctypes
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from crossdock import _native

_CAP_IPC_LOCK, _CAP_SYS_PTRACE = 14, 19
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


class Problem(NamedTuple):
    name: str
    detail: str
    remedy: str


def info() -> dict[str, Any]:
    """Describes this machine's transports, devices, problems, settings and limits.

    The call initializes the CUDA driver.
    """
    found = _native.info()
    problems = [*diagnose(Path("/")), *_settings_problems(found)]
    return found | {"problems": [problem._asdict() for problem in problems]}


def _settings_problems(found: dict[str, Any]) -> Iterator[Problem]:
    chosen = [
        row["site"] or f"{row['variable']}={row['value']}"
        for row in found["settings"]
        if row["name"] in ("rdma_devices", "rdma_gid_index")
        and row["value"]
        and (found["rdma_ports"] or not row["site"])  # An image may set NCCL's variables for other machines.
    ]
    if chosen and not any(port["usable"] for port in found["rdma_ports"]):
        ports = ", ".join(port["name"] for port in found["rdma_ports"]) or "none"
        yield Problem(
            "rdma_settings",
            f"no RDMA port is usable with {' and '.join(chosen)}",
            f"choose among this machine's ports ({ports}), or leave the choice unset",
        )


def diagnose(root: Path) -> Iterator[Problem]:
    """Reads proc, sys and dev under `root`, which is / except in tests."""
    nics = sorted(path.name for path in root.glob("sys/class/infiniband_verbs/uverbs*"))
    has_gpu = any(
        _read_text(device / "vendor") == _NVIDIA and _read_text(device / "class").startswith(_DISPLAY_CLASS)
        for device in root.glob("sys/bus/pci/devices/*")
    )
    driver = _read_text(root / "proc/driver/nvidia/version")
    if nics:
        yield from _rdma_problems(root, nics)
    if (has_gpu or driver) and not any((root / "dev" / name).exists() for name in ("nvidiactl", "dxg")):
        yield Problem(
            "gpu_devices",
            "the machine has an NVIDIA GPU, but there is no /dev/nvidiactl",
            "start the container with `--gpus all`, or request nvidia.com/gpu"
            if driver
            else "install NVIDIA's driver",
        )
    if (
        nics
        and driver
        and "Open Kernel Module" not in driver
        and not (root / "sys/module/nvidia_peermem").exists()
    ):
        yield Problem(
            "peermem",
            "NICs reach GPU memory neither by dma-buf nor by nvidia-peermem, so it is staged on the host",
            "run `modprobe nvidia-peermem` on the host, or use NVIDIA's open kernel modules",
        )
    yield from _cross_memory_problems(root)


def _rdma_problems(root: Path, nics: list[str]) -> Iterator[Problem]:
    nodes = [root / "dev/infiniband" / name for name in nics]
    if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        state = "forbidden" if any(node.exists() for node in nodes) else "not"
        yield Problem(
            "rdma_devices",
            f"the machine has RDMA devices, but {nodes[0].name} is {state} in /dev",
            "start the container with `--device /dev/infiniband`, or request an RDMA resource; "
            "on a host, install rdma-core's udev rules",
        )
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit != resource.RLIM_INFINITY and not _has_capability(root, _CAP_IPC_LOCK):
        yield Problem(
            "memlock",
            f"RDMA can register only {limit:,} bytes of host memory",
            "use `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity, or Docker's `--ulimit memlock=-1`",
        )


def _cross_memory_problems(root: Path) -> Iterator[Problem]:
    effect = "so ordinary memory takes two copies between this host's processes"
    alternative = "or use memory from Endpoint.allocate, which needs no such call"
    scope = _read_text(root / "proc/sys/kernel/yama/ptrace_scope")
    if scope == "3" or (scope in ("1", "2") and not _has_capability(root, _CAP_SYS_PTRACE)):
        remedy = (
            "set it to 0 and restart the host"
            if scope == "3"
            else "run `sysctl kernel.yama.ptrace_scope=0`, grant CAP_SYS_PTRACE"
        )
        yield Problem(
            "ptrace_scope", f"kernel.yama.ptrace_scope is {scope}, {effect}", f"{remedy}, {alternative}"
        )
    # This call copies nothing, so it can fail only if a seccomp filter forbids it.
    if ctypes.CDLL(None).process_vm_readv(os.getpid(), *[ctypes.c_ulong(0)] * 5) != 0:
        yield Problem(
            "seccomp",
            f"process_vm_readv is forbidden, {effect}",
            f"start the container with `--cap-add SYS_PTRACE`, {alternative}",
        )


def _has_capability(root: Path, number: int) -> bool:
    found = re.search(r"^CapEff:\s*([0-9a-f]+)", _read_text(root / "proc/self/status"), re.MULTILINE)
    return found is not None and int(found[1], 16) >> number & 1 == 1


def _read_text(path: Path) -> str:
    """Returns an empty string if the file cannot be read."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
