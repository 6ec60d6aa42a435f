"""How NCCL finds the plugin, what the plugin tells it, and where the plugin listens."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
from crossdock.cli import app
from harness.memory import MIB
from harness.network import split_address
from typer.testing import CliRunner

from integrations.nccl.job import PLUGIN, exchange, ring
from integrations.nccl.library import HOST_MEMORY

# Without `site`, this process can import neither crossdock nor numpy. It exits with a listener open.
LOAD = """
import sys, library
plugin = library.Library(sys.argv[1])
try:
    report = {"devices": plugin.devices(), "name": plugin.table.name, "properties": plugin.properties()}
    plugin.listen()
except library.Failure as failure:
    report = {"failure": str(failure)}
print(report | {"lines": library.lines})
"""


def load_on(host, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CROSSDOCK_")}
    command = [*host.launcher, sys.executable, "-S", "-c", LOAD, PLUGIN]
    environment = inherited | {"PYTHONPATH": str(Path(__file__).parent)} | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return ast.literal_eval(done.stdout)


def test_the_command_prints_the_library():
    assert CliRunner().invoke(app, ["nccl", "path"]).stdout == f"{PLUGIN}\n"
    assert "libpython" not in subprocess.check_output(["ldd", PLUGIN], text=True)


def test_the_plugin_offers_one_device_for_host_memory(hosts):
    report = load_on(hosts[0])
    assert (report["name"], report["devices"]) == (b"crossdock", 1)
    assert report["properties"].pop("speed") >= 0
    assert report["properties"] == {
        "name": b"crossdock",
        "pciPath": None,
        "ptrSupport": HOST_MEMORY,
        "maxComms": 65536,
        "maxRecvs": 1,
    } | dict.fromkeys(["guid", "regIsGlobal", "port", "latency", "netDeviceType", "netDeviceVersion"], 0)


@pytest.mark.parametrize(
    ("environment", "interface"),
    [
        ({"NCCL_SOCKET_IFNAME": "lo"}, "lo"),
        ({"NCCL_SOCKET_IFNAME": "eth,wi"}, "wire"),
        ({"NCCL_SOCKET_IFNAME": "^docker,lo"}, "wire"),
        ({"NCCL_SOCKET_IFNAME": "=l,wire"}, "wire"),
        ({"NCCL_SOCKET_IFNAME": "wire", "CROSSDOCK_LISTEN": "127.0.0.1"}, "lo"),
    ],
)
def test_the_plugin_listens_on_the_interface_that_was_chosen_for_nccl(hosts, environment, interface):
    address = "127.0.0.1" if interface == "lo" else hosts[0].address
    assert any(f"listens at {address}:" in line for line in load_on(hosts[0], **environment)["lines"])


@pytest.mark.parametrize("variable", ["NCCL_SOCKET_IFNAME", "CROSSDOCK_TIMEOUT"])
def test_a_bad_setting_is_named_and_init_still_succeeds(hosts, variable):
    """Some releases of NCCL crash if `init` fails. `Library` would raise then."""
    failure = load_on(hosts[0], **{variable: "junk"})["failure"]
    assert failure.startswith("INVALID_USAGE")
    assert variable in failure


def test_an_endpoint_with_more_addresses_than_fit_in_a_handle_connects(start_rank):
    addresses = [f"127.0.0.{number}" for number in range(1, 9)]
    ranks = [start_rank(CROSSDOCK_LISTEN=",".join(addresses)), start_rank()]
    assert [split_address(stats["address"])[0] for stats in ranks[0].stats()] == [addresses[0]] * 2
    exchange(ranks, ring(ranks, 2), [100, MIB, 0] * 4)
