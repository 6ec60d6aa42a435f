"""Network faults for tests that run inside the virtual machine of tests/system/vm/softroce-vm."""

import contextlib
import os
import subprocess

IN_VM = os.environ.get("SOFTROCE_VM") == "1"


def ip(*commands):
    """Runs commands of `ip` in one process, since starting each takes long under emulation."""
    assert IN_VM
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextlib.contextmanager
def unplugged(*numbers):
    """Makes the virtual switch silently drop the packets of each device rxe<number>."""
    ip(*(f"link set sw{number} nomaster" for number in numbers))
    try:
        yield
    finally:
        ip(*(f"link set sw{number} master switch" for number in numbers))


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
