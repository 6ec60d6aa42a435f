"""The wheels in dist/. Only `make test-wheels` collects this file, after it has built them."""

import json
import os
import re
import shlex
import sys
import zipfile
from pathlib import Path

import pytest

from system.install import tools
from system.install.tools import ROOT, run

pytestmark = pytest.mark.timeout(3600)

VERSION = os.environ.get("WHEEL_PYTHON", "{}.{}".format(*sys.version_info))
WORK = ROOT / "build/wheels"
LIBRARIES = {
    "libcrossdock.so",
    "libcrossdock_cuda.so",
    "libcrossdock_libfabric.so",
    "libcrossdock_ucx.so",
    "libcrossdock_verbs.so",
    "libnccl-net-crossdock.so",
    "libplugin_CROSSDOCK.so",
}
# The routes of the conformance suite that run under qemu-user, which has no process_vm_readv.
EMULATED_ROUTES = "shm-mapped or shm-ring or tcp-ipv4"
BEYOND_THE_EMULATOR = (
    "(frozen_holders_copy and dies)",  # It has no robust futexes, by which a death shows at once.
    "leave_address_space",  # It ignores a limit on the address space, which these two set.
    "a_route_that_failed_for_a_moment",
    "a_ring_that_has_released_its_memory",  # It ignores MADV_REMOVE.
    "a_forked_child_that_exits",  # It aborts when a forked child starts a thread.
    "(ten_thousand_buffers and shm-mapped)",  # Its own tables grow with each new range that is mapped.
    "(bad_handshakes and few)",  # The flood must make 5,000 connections in 20 s.
)


def wheel_for(processor):
    (found,) = (ROOT / "dist").glob(f"*-cp{VERSION.replace('.', '')}-manylinux_2_28_{processor}.whl")
    return found


@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
def test_a_wheel_has_every_library_and_nothing_of_the_machine_that_built_it(processor, tmp_path):
    with zipfile.ZipFile(wheel_for(processor)) as archive:
        archive.extractall(tmp_path)
    libraries = list(tmp_path.rglob("*.so*"))
    extension = f"_native.cpython-{VERSION.replace('.', '')}-{processor}-linux-gnu.so"
    assert {library.name for library in libraries} >= {*LIBRARIES, extension}
    assert not (tmp_path / "crossdock.libs").exists()
    for library in libraries:
        dynamic = run("readelf", "--dynamic", "--dyn-syms", "--wide", library, cwd=tmp_path).stdout
        folders = ":".join(re.findall(r"Library r(?:un)?path: \[(.*)\]", dynamic)).split(":")
        assert all(folder.startswith("$ORIGIN") for folder in filter(None, folders)), library
        assert not re.search(r" (SSL_|EVP_|OPENSSL_|cudaLaunch)\w+", dynamic), library
        # A library with a C++ runtime of its own could not throw to the others.
        assert "[libstdc++.so.6]" in dynamic, library


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    made = tools.Venv(tmp_path_factory.mktemp("clean"), WORK / f"python-{VERSION}-x86_64/bin/python")
    made.install("--only-binary=:all:", wheel_for("x86_64"))
    return made


def test_the_wheel_runs_the_benchmark_without_torch(venv):
    tools.check_bench_without_torch(venv)


def test_the_modules_load_with_the_hosts_libraries(venv):
    isolated = "unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])
    info = "sh", "-c", 'PATH=$PATH:/usr/sbin; ip link set lo up; exec "$0" info --json', venv.crossdock
    rows = json.loads(venv.run(*isolated, *info).stdout)["transports"]
    details = {row["name"]: row["detail"] for row in rows if not row["usable"]}
    assert not details.keys() & {"shm", "tcp", "libfabric", "ucx"}
    assert not any("built without" in detail for detail in details.values())
    assert ".so" not in details.get("rdma", "")


def test_a_cpp_program_builds_against_the_wheel(venv, tmp_path):
    tools.check_cpp_example(Path(venv.evaluate("crossdock", "crossdock.cmake_prefix()")), tmp_path)


def test_the_demo_runs_with_no_compiler(tmp_path):
    venv = tools.Venv(tmp_path, WORK / f"python-{VERSION}-x86_64/bin/python")
    tools.check_demo(venv, wheel_for("x86_64"), PATH=str(venv.python.parent))


@pytest.fixture
def emulated_python(tmp_path):
    """Returns a program that runs an Arm Python with the Arm wheel. It is also `sys.executable`."""
    home, packages = WORK / f"python-{VERSION}-aarch64", tmp_path / "packages"
    platforms = "--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64"
    options = "--only-binary=:all:", f"--python-version={VERSION}", f"--target={packages}", *platforms
    wanted = wheel_for("aarch64"), "pytest", "pytest-timeout"
    run(sys.executable, "-m", "pip", "install", *options, *wanted, cwd=tmp_path)
    sysroot = WORK / "toolchain/aarch64-conda-linux-gnu/sysroot"
    program = tmp_path / "python"
    variables = "-E", f"PYTHONHOME={home}", "-E", f"LD_LIBRARY_PATH={home}/lib"
    emulator = "qemu-aarch64", "-cpu", "neoverse-n1", "-L", sysroot, "-0", program
    command = shlex.join(map(str, [*emulator, *variables, home / "bin/python"]))
    program.write_text(f'#!/bin/sh\nPYTHONPATH={packages}:$PYTHONPATH exec {command} "$@"\n')
    program.chmod(0o755)
    return program


def test_the_arm_wheel_keeps_the_promises_under_an_emulator(emulated_python):
    chosen = " and not ".join([f"({EMULATED_ROUTES})", *BEYOND_THE_EMULATOR])
    options = "-q", "-p", "no:cacheprovider", "-m", "not slow and not gpu", "-k", chosen
    # The emulator takes about 16 times the processor time.
    done = run(
        emulated_python, "-m", "pytest", *options, "tests/conformance", cwd=ROOT, EMULATOR_SLOWDOWN="16"
    )
    print(done.stdout.splitlines()[-1])
