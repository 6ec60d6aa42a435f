"""The wheel and the sdist. These tests reuse the objects of `make build`, so `make test-all` runs them."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import crossdock
import pytest

from system.install import tools
from system.install.tools import ROOT

# Building the wheel first compiles whatever is out of date.
pytestmark = pytest.mark.timeout(900)

# What `crossdock info` must say of each transport whose library is missing.
REASONS = {
    "cuda_ipc": r"libcuda\.so",
    "libfabric": r"libfabric\.so",
    "nccl": r"libcuda\.so|libnccl\.so",
    "rdma": r"libibverbs\.so|no RDMA device",
    "ucx": r"libuc[ps]\.so",
}


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    made = tools.Venv(tmp_path_factory.mktemp("clean"))
    made.install(wheel)
    return made


@pytest.fixture(scope="module")
def prefix(venv):
    return Path(venv.evaluate("crossdock", "crossdock.cmake_prefix()"))


@pytest.mark.slow
def test_the_wheel_runs_the_benchmark_without_torch(venv):
    tools.check_bench_without_torch(venv)


@pytest.mark.slow
def test_the_wheel_holds_the_package_and_its_headers_and_no_junk(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if not name.endswith("/") and ".dist-info/" not in name}
    places = {"python/": "", "engine/include/": "crossdock/include/"}
    expected = {
        target + name.removeprefix(source)
        for name in tools.source_files()
        for source, target in places.items()
        if name.startswith(source)
    }
    assert {name for name in held if not name.endswith((".so", ".cmake"))} == expected


@pytest.mark.slow
def test_the_wheel_works_without_any_vendors_library_and_says_why(venv, tmp_path):
    unshare = "unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])
    if subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("cannot make a mount namespace")

    def run_without_vendors(*command, **options):
        script = Path(__file__).with_name("without_vendors.py")
        return venv.run(*unshare, sys.executable, script, tempfile.mkdtemp(dir=tmp_path), *command, **options)

    rows = json.loads(run_without_vendors(venv.crossdock, "info", "--json").stdout)["transports"]
    assert {row["name"] for row in rows if row["usable"]} == {"shm", "tcp"}
    reasons = {row["name"]: row["detail"] for row in rows if not row["usable"]}
    assert reasons.keys() == REASONS.keys()
    for name, reason in reasons.items():
        assert re.search(f"{REASONS[name]}|built without", reason), reason
    for library in "libcuda.so.1", "libibverbs.so.1", "libucp.so.0":
        failed = run_without_vendors(venv.python, "-c", f"import ctypes; ctypes.CDLL({library!r})", status=1)
        assert "No such file" in failed.stderr
    assert json.loads(run_without_vendors(venv.crossdock, *tools.BENCH).stdout)["results"]


@pytest.mark.parametrize(
    ("module", "extra"),
    [
        ("ep", "torch"),
        ("deep_ep", "torch"),
        ("distributed", "torch"),
        ("ray", "ray"),
        ("directory", "directory"),
        ("metrics", "metrics"),
    ],
)
@pytest.mark.slow
def test_a_subpackage_names_the_extra_that_it_lacks(venv, module, extra):
    last = venv.run(venv.python, "-c", f"import crossdock.{module}", status=1).stderr.splitlines()[-1]
    assert last.startswith("ModuleNotFoundError")
    assert f"[{extra}]" in last


@pytest.mark.parametrize(("command", "extra"), [("demo", "demo"), ("bench ep", "torch")])
@pytest.mark.slow
def test_a_command_names_the_extra_that_it_lacks(venv, command, extra):
    (line,) = venv.run(venv.crossdock, *command.split(), status=1).stderr.splitlines()
    assert f"[{extra}]" in line


@pytest.mark.slow
def test_hand_offs_need_no_extra(venv):
    assert venv.evaluate("crossdock.kv", "crossdock.kv.Worker.__name__") == "Worker"


@pytest.mark.slow
def test_a_cpp_program_builds_against_the_wheel(prefix, tmp_path):
    tools.check_cpp_example(prefix, tmp_path)


@pytest.mark.slow
def test_the_installed_headers_need_nothing_from_the_checkout(prefix, tmp_path):
    headers = sorted((prefix / "include/crossdock").iterdir())
    (tmp_path / "all.cc").write_text("".join(f"#include <crossdock/{header.name}>\n" for header in headers))
    tools.run("c++", "-std=c++20", "-fsyntax-only", f"-I{prefix}/include", "all.cc", cwd=tmp_path)


@pytest.mark.slow
def test_cmake_refuses_a_release_that_is_too_old(prefix, tmp_path):
    lines = "cmake_minimum_required(VERSION 3.24)", "project(p NONE)", "find_package(crossdock 99 REQUIRED)"
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    assert f"version: {crossdock.__version__}" in tools.configure(tmp_path, prefix, status=1).stderr


@pytest.mark.slow
def test_the_sdist_holds_the_sources_and_no_junk(tmp_path):
    sources = tools.source_files()
    checkout = tmp_path / "checkout"
    for name in [*sources, "notes.txt", "build/dev/a.o", "python/crossdock/__pycache__/a.pyc"]:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, checkout / name) if name in sources else (checkout / name).touch()
    with tarfile.open(tools.build_sdist(checkout, tmp_path)) as archive:
        held = {member.name.partition("/")[2] for member in archive if member.isfile()}
    for_developers = ".", "CMakePresets.json", "Makefile", "benchmarks/", "requirements/", "tests/", "wheels/"
    assert held == {name for name in sources if not name.startswith(for_developers)} | {"PKG-INFO"}
