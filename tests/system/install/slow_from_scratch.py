"""Tests that compile from scratch or install torch. Only `make test-install` collects this file."""

import importlib.util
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


@pytest.mark.parametrize("kind", ["sdist", "git URL"])
def test_pip_shows_which_transports_were_left_out(checkout, tmp_path, kind):
    """pip runs on a terminal, without `--verbose`. It compiles nothing here, and installs only the note."""
    source = tools.build_sdist(checkout, tmp_path) if kind == "sdist" else f"git+{checkout.as_uri()}"
    missing = "cmake.define.CROSSDOCK_CUDA=OFF", "cmake.define.VERBS_IS_RECENT=OFF"
    settings = *missing, "build.targets=list_install_components", "install.components=note"
    on_terminal = sys.executable, "-c", "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"
    pip = sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-cache-dir"
    options = f"--target={tmp_path}/installed", *(f"-C{setting}" for setting in settings)
    shown = run(*on_terminal, *pip, *options, source, cwd=tmp_path).stdout
    notes = dict(re.findall(r"^  ([a-z][\w, ]+): (.*)$", shown.partition("built without")[2], re.MULTILINE))
    assert notes.keys() == {"cuda_ipc, nccl, and GPU memory", "rdma"}
    assert "libibverbs-dev" in notes["rdma"]


def test_the_demo_extra_is_enough_for_the_demo(wheel, tmp_path):
    tools.check_demo(tools.Venv(tmp_path), wheel)
