"""Which transport serves a machine with EFA or Slingshot. Each helper sees a made-up /sys/class."""

import contextlib
import logging

import crossdock
import numpy as np
import pytest
from harness.process import Process, ProcessSpec
from harness.routes import with_libfabric_shim

pytestmark = [pytest.mark.libfabric, pytest.mark.ucx]

EFA = {
    "infiniband/rdmap79s0/node_type": "7: unspecified",
    "infiniband/rdmap79s0/device/vendor": "0x1d0f",
    "infiniband/rdmap79s0/device/device": "0xefa1",
    "infiniband/rdmap79s0/ports/1/state": "4: ACTIVE",
    "infiniband/rdmap79s0/ports/1/link_layer": "Unknown",
}
SLINGSHOT = {"cxi/cxi0/dev": "236:0"}
# UCX lists its interfaces from /sys/class/net, so the made-up folder links to this namespace's real one.
MOUNT = 'mount -t sysfs sysfs "$0/real" && mount --bind "$0/class" /sys/class && exec "$@"'


@pytest.fixture
def machine(hosts, tmp_path):
    """Returns a function that starts a helper on a machine with those files."""
    with contextlib.ExitStack() as stack:

        def start(files, launcher=()):
            for folder in "real", "class":
                (tmp_path / folder).mkdir()
            (tmp_path / "class/net").symlink_to(tmp_path / "real/class/net")
            for name, line in files.items():
                (tmp_path / "class" / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / "class" / name).write_text(f"{line}\n")
            mounting = "unshare", "--mount", "sh", "-c", MOUNT, str(tmp_path)
            process = Process(ProcessSpec(launcher=(*hosts[0].launcher, *mounting, *launcher)))
            stack.callback(process.kill)
            return process

        yield start


def write_between_hosts(transports=None):
    """Returns the default ranking, the transport of a write, `explain()`, and the warnings.

    The owner leaves out the transports that reach only its own host.
    """
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("crossdock").addHandler(handler)
    with crossdock.Endpoint(listen="127.0.0.1") as first, crossdock.Endpoint(listen="127.0.0.1"):
        ranking = [name for name in first.transports if name not in ("cuda_ipc", "shm")]
    with (
        crossdock.Endpoint(listen="127.0.0.1", transports=transports or ranking) as owner,
        crossdock.Endpoint(listen="127.0.0.1", transports=transports) as holder,
    ):
        source, target = np.random.default_rng(1).integers(256, size=(2, 4 << 20), dtype=np.uint8)
        remote = holder.open(owner.export(target))
        transfer = holder.write(source, remote)
        transfer.wait()
        assert np.array_equal(source, target)
        return ranking, transfer.transport, remote.peer.explain(), warnings


@pytest.mark.parametrize(
    ("files", "provider", "expected"),
    [(EFA, "efa", ["libfabric", "ucx", "tcp"]), (SLINGSHOT, "cxi", ["libfabric", "tcp", "ucx"])],
    ids=["efa", "slingshot"],
)
def test_libfabric_serves_the_fabric_with_no_setting(machine, files, provider, expected):
    process = machine(files, with_libfabric_shim(LIBFABRIC_SHIM=provider))
    ranking, transport, explanation, warnings = process.run(write_between_hosts)
    assert (ranking, transport, warnings) == (expected, "libfabric", [])
    assert f"libfabric: up from {provider}" in explanation


@pytest.mark.parametrize(
    ("files", "name"), [(EFA, "EFA"), (SLINGSHOT, "Slingshot")], ids=["efa", "slingshot"]
)
def test_a_fabric_that_nothing_drives_falls_to_tcp_with_one_warning(machine, files, name):
    _, transport, explanation, warnings = machine(files).run(write_between_hosts)
    assert transport == "tcp"
    (warning,) = (line for line in warnings if "libfabric can't be used" in line)
    for text in warning, explanation:
        assert f"this machine has {name}, but libfabric" in text
        assert "CROSSDOCK_TRANSPORTS=cuda_ipc,shm,nccl,tcp" in text
    assert ("would only use sockets" in explanation) == (name == "EFA")


# On EFA, UCX is polled.
@pytest.mark.parametrize("files", [{}, EFA], ids=["sleeping", "polling"])
def test_explain_says_when_ucx_only_uses_sockets(machine, files):
    process = machine(files, ("env", "UCX_TLS=tcp"))
    _, transport, explanation, _ = process.run(write_between_hosts, ["ucx"])
    assert transport == "ucx"
    assert "ucx: UCX only uses sockets: tcp/lo\n" in explanation
