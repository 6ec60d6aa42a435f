"""Network faults for tests that run inside the virtual machine of tests/system/vm/softroce-vm."""

import contextlib
import os
import subprocess

IN_VM = os.environ.get("SOFTROCE_VM") == "1"


@contextlib.contextmanager
def unplugged(number):
    """Makes the virtual switch silently drop the packets of the device rxe<number>."""
    assert IN_VM
    subprocess.run(["ip", "link", "set", f"sw{number}", "nomaster"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", f"sw{number}", "master", "switch"], check=True)


@contextlib.contextmanager
def impaired(number, *netem):
    """Delays or slows the packets that go to rxe<number>. `netem` holds the arguments for tc-netem."""
    assert IN_VM
    subprocess.run(
        ["tc", "qdisc", "add", "dev", f"sw{number}", "root", "netem", "limit", "65536", *netem], check=True
    )
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", f"sw{number}", "root"], check=True)
