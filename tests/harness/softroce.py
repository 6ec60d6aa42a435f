"""The virtual machine of tests/system/vm/softroce-vm, from the inside."""

import contextlib
import os
import subprocess

IN_VM = os.environ.get("SOFTROCE_VM") == "1"


@contextlib.contextmanager
def unplugged(number):
    """The switch silently drops the packets of that device."""
    assert IN_VM
    subprocess.run(["ip", "link", "set", f"sw{number}", "nomaster"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", f"sw{number}", "master", "switch"], check=True)


@contextlib.contextmanager
def impaired(number, *netem):
    """The switch's port to that device delays or slows its packets, as tc-netem says."""
    assert IN_VM
    subprocess.run(
        ["tc", "qdisc", "add", "dev", f"sw{number}", "root", "netem", "limit", "65536", *netem], check=True
    )
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", f"sw{number}", "root"], check=True)
