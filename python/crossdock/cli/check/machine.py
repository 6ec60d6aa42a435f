"""Describes this machine for the report of `crossdock check`. The description holds no key."""

import contextlib
import os
import platform
import re
from pathlib import Path
from typing import Any

import crossdock

HIDDEN = "(hidden)"

_LIBRARIES = re.compile(
    r"/(lib(?:fabric|ibverbs|efa|cxi|mlx5|ucp|nccl[\w-]*|cuda)[.-][^/\s]*)$", re.MULTILINE
)
_VARIABLE_PREFIXES = ("FI_", "NCCL_", "UCX_", "CUDA_VISIBLE_")
# A VNI is Slingshot's key to a virtual network, and NCCL_COMM_ID lets a process join a communicator.
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASS|AUTH|CRED|VNI|COMM_ID")
_PCI_KINDS = {"0x02": "nic", "0x03": "gpu", "0x0c06": "nic"}


def describe_machine(root: Path = Path("/")) -> dict[str, Any]:
    """Reads proc and sys under `root`, which is / except in tests."""
    found = crossdock.info()  # This loads the libraries, so it must come before they are listed.
    del found["limits"]
    return {
        "versions": _versions(root),
        "topology": _topology(root),
        "environment": {
            name: HIDDEN if _SECRET_NAME.search(name) else value
            for name, value in sorted(os.environ.items())
            if name.startswith(_VARIABLE_PREFIXES)
        },
        **found,
    }


def _versions(root: Path) -> dict[str, Any]:
    devices = sorted(root.glob("sys/class/infiniband/*"))
    return {
        "crossdock": crossdock.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "nvidia_driver": _read(root / "proc/driver/nvidia/version").partition("\n")[0],
        "libraries": sorted(set(_LIBRARIES.findall(_read(root / "proc/self/maps")))),
        "firmware": {device.name: _read(device / "fw_ver") for device in devices},
    }


def _topology(root: Path) -> list[dict[str, Any]]:
    """Lists the GPUs and NICs. Two devices share the PCIe switches with which both of their paths start."""
    rows = []
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        code = _read(device / "class")
        if kind := next((kind for start, kind in _PCI_KINDS.items() if code.startswith(start)), None):
            folder, driver = device.resolve(), device / "driver"
            rows.append(
                {
                    "kind": kind,
                    "names": sorted(
                        entry.name
                        for group in ("net", "infiniband", "cxi")
                        for entry in folder.glob(f"{group}/*")
                    ),
                    "pci_id": f"{_read(device / 'vendor')}:{_read(device / 'device')}",
                    "pci_path": str(folder).rpartition("/sys/devices/")[2],
                    "numa_node": _read(device / "numa_node"),
                    "link": f"{_read(device / 'current_link_speed')} x{_read(device / 'current_link_width')}",
                    "driver": driver.resolve().name if driver.exists() else "",
                }
            )
    return rows


def _read(path: Path) -> str:
    """Returns an empty string if the file cannot be read."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
