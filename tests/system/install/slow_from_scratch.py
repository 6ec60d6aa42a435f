"""Tests that compile from scratch or install torch. Only `make test-install` collects this file."""

import importlib.util
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pybind11
import pytest

from system.install import tools
from system.install.tools import ROOT, run, tool

pytestmark = pytest.mark.timeout(3600)

# Every build uses this folder in its own copy of the sources, so that ccache can share their objects.
BUILD = "build/fresh"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Makes a repository whose only commit is the working tree, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in tools.source_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for arguments in ["init"], ["add", "."], ["commit", "--message=Snapshot"]:
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture
def variables(tmp_path):
    found = {"TMPDIR": str(tmp_path), "SKBUILD_BUILD_DIR": BUILD}
    if shutil.which("ccache"):
        found |= {f"CMAKE_{language}_COMPILER_LAUNCHER": "ccache" for language in ("CXX", "CUDA")}
        found["CCACHE_BASEDIR"] = str(tmp_path)
        # ccache hashes the compiler's name, so every build must use the same one.
        found["CXX"] = os.environ.get("CXX", "c++")
        # pip installs pybind11 into a new folder for each build, and the new path would defeat ccache.
        found["SKBUILD_CMAKE_DEFINE"] = f"pybind11_DIR={pybind11.get_cmake_dir()}"
    return found


def test_a_cpp_program_builds_against_a_plain_cmake_install(checkout, variables, tmp_path):
    source = shutil.copytree(checkout, tmp_path / "source")
    run(tool("cmake"), "-GNinja", f"-B{BUILD}", cwd=source, **variables)
    run(tool("cmake"), "--build", BUILD, f"-j{len(os.sched_getaffinity(0))}", cwd=source, **variables)
    run(tool("cmake"), "--install", BUILD, "--prefix", tmp_path / "staged", cwd=source)
    shutil.rmtree(source)
    prefix = (tmp_path / "staged").rename(tmp_path / "moved")
    tools.check_cpp_example(prefix, tmp_path)


def test_the_package_builds_offline_with_the_headers_that_torch_ships(checkout, variables, tmp_path):
    """torch's {fmt} is newer than Debian's, and stricter: it refuses to format an enum."""
    headers = Path(importlib.util.find_spec("torch").origin).with_name("include")
    settings = f"FMT_HEADERS={headers}", "CMAKE_CXX_FLAGS_RELEASE=-O0"
    options = "--no-build-isolation", "--no-deps", "--no-index", f"--wheel-dir={tmp_path}"
    source = shutil.copytree(checkout, tmp_path / "source")
    defines = (f"-Ccmake.define.{setting}" for setting in settings)
    run(sys.executable, "-m", "pip", "wheel", *options, *defines, ".", cwd=source, **variables)
    assert (source / BUILD / "dependencies/fmt").resolve() == (headers / "fmt").resolve()
    venv = tools.Venv(tmp_path)
    venv.install(*tmp_path.glob("*.whl"))
    tools.check_bench_without_torch(venv)


def test_the_sdist_installs_and_runs_the_benchmark(checkout, variables, tmp_path):
    venv = tools.Venv(tmp_path)
    venv.install("--no-cache-dir", tools.build_sdist(checkout, tmp_path), **variables)
    tools.check_bench_without_torch(venv)


def test_a_git_url_installs_and_runs_the_benchmark(checkout, variables, tmp_path):
    venv = tools.Venv(tmp_path)
    venv.install(f"git+{checkout.as_uri()}", **variables)
    tools.check_bench_without_torch(venv)


def test_the_demo_extra_is_enough_for_the_demo(wheel, tmp_path):
    (torch,) = re.findall(r"^torch==.*", (ROOT / "requirements/demo.txt").read_text(), re.MULTILINE)
    venv = tools.Venv(tmp_path)
    venv.install(torch)
    venv.install(torch, f"{wheel}[demo]")
    done = venv.run(venv.crossdock, "demo", "--random-weights", "--json", HF_HUB_OFFLINE="1")
    assert json.loads(done.stdout)["matches"] is True
