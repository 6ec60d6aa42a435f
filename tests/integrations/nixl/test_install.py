"""`crossdock nixl`, run on a copy of NIXL's wheel, and the plugin's match with NIXL's binary interface."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

PLUGINS = ".nixl_cu13.mesonpy.libs/plugins"
WHEEL = metadata.distribution("nixl_cu13")
SITE = Path(WHEEL.locate_file(""))
MAKE_BOTH_BACKENDS = """
import os, nixl_cu13 as nixl
agent = nixl.nixl_agent("both", nixl.nixl_agent_config(backends=["UCX", "CROSSDOCK"]))
print("backends", *agent.backends, flush=True)
os._exit(0)
"""


@pytest.fixture
def site(tmp_path):
    for name in (".nixl_cu13.mesonpy.libs", "nixl_cu13", f"nixl_cu13-{WHEEL.version}.dist-info"):
        shutil.copytree(
            SITE / name, tmp_path / name, ignore=shutil.ignore_patterns("crossdock", "*CROSSDOCK*")
        )
    (tmp_path / "nixl_cu13.libs").symlink_to(SITE / "nixl_cu13.libs")
    return tmp_path


@pytest.fixture
def python(site, hosts):
    def run(*arguments, status=0):
        environment = os.environ | {"PYTHONPATH": str(site), "UCX_NET_DEVICES": "lo", "UCX_MODULES": "^ib"}
        done = subprocess.run(
            [*hosts[0].launcher, sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout if status == 0 else done.stderr

    return run


@pytest.mark.slow
def test_install_leaves_ucx_working_and_uninstall_undoes_it(site, python):
    before = sorted(os.listdir(site / PLUGINS))
    for _ in range(2):
        (installed,) = json.loads(python("-m", "crossdock", "nixl", "install", "--json"))["installed"]
    assert installed["plugins"] == str(site / PLUGINS)
    assert "backends UCX CROSSDOCK\n" in python("-c", MAKE_BOTH_BACKENDS)
    python("-m", "crossdock", "nixl", "uninstall")
    assert sorted(os.listdir(site / PLUGINS)) == before
    assert "backends UCX\n" in python("-c", MAKE_BOTH_BACKENDS)


def test_a_version_that_has_not_been_checked_is_refused_and_loses_the_plugin(site, python):
    python("-m", "crossdock", "nixl", "install")
    (record,) = site.glob("*.dist-info/METADATA")
    record.write_text(record.read_text().replace(f"Version: {WHEEL.version}", "Version: 0.10.0"))
    for command in ("install", "path"):
        assert "version 0.10.0" in python("-m", "crossdock", "nixl", command, status=1)
    assert not list((site / PLUGINS).glob("*CROSSDOCK*"))


def test_a_failed_self_test_leaves_nothing_behind(site, python, monkeypatch):
    monkeypatch.setenv("CROSSDOCK_THREADS", "many")
    assert "the self-test failed" in python("-m", "crossdock", "nixl", "install", status=1)
    assert not list((site / PLUGINS).glob("*CROSSDOCK*"))


def test_the_virtual_functions_are_in_the_order_of_nixls_own_plugin():
    def readelf(options):
        return subprocess.check_output(["readelf", options, SITE / PLUGINS / "libplugin_POSIX.so"], text=True)

    start, size = re.search(r": (\w+) +(\d+) .* _ZTV15nixlPosixEngine$", readelf("-sW"), re.M).groups()
    table = range(int(start, 16), int(start, 16) + int(size))
    entries = re.findall(r"^(\w+) .*? nixl\w+Engine::(\w+)", readelf("-rWC"), re.M)
    theirs = [name for offset, name in sorted(entries) if int(offset, 16) in table]
    header = (Path(__file__).parents[3] / "bindings/nixl/abi.h").read_text()
    ours = re.findall(r"virtual [\w:<>]+ (\w+)\(", header)
    assert len(theirs) == 25
    assert [re.sub("OfPeers|Here", "", name) for name in ours] == theirs
