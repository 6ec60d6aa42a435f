"""Clean virtual environments, and the checks that each kind of installation must pass."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
BENCH = "bench", "--json", "--seconds=0.01", "--pool-mib=16"


def run(*command, cwd, status=0, **variables):
    """Returns the finished process. No variable in its environment points at the checkout."""
    search_paths = "PYTHONPATH", "LD_LIBRARY_PATH", "CMAKE_PREFIX_PATH", "VIRTUAL_ENV"
    environment = {name: value for name, value in os.environ.items() if name not in search_paths}
    environment |= {"CROSSDOCK_LISTEN": "127.0.0.1"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == status, f"{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done


def tool(name):
    """Finds cmake or ninja as the wheel's build does: by its variable, or else in this environment."""
    chosen = os.environ.get(f"{name.upper()}_EXECUTABLE")
    return chosen or shutil.which(name, path=Path(sys.executable).parent) or name


def source_files():
    """Returns the files that git tracks, and the new files that git does not ignore."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    return {name for name in listed.split("\0") if (ROOT / name).is_file()}


def build_sdist(source, folder):
    program = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", program, folder, cwd=source)
    (sdist,) = folder.glob("*.tar.gz")
    return sdist


class Venv:
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        self.crossdock = folder / "venv/bin/crossdock"
        self.run(python, "-m", "venv", "--without-pip", "venv")

    def run(self, *command, **options):
        return run(*command, cwd=self.folder, **options)

    def install(self, *arguments, **variables):
        pip = sys.executable, "-m", "pip", "--python", self.python
        self.run(*pip, "install", "--no-compile", *arguments, **variables)

    def evaluate(self, module, expression):
        return self.run(self.python, "-c", f"import {module}; print({expression})").stdout.strip()


def check_bench_without_torch(venv):
    assert venv.evaluate("importlib.util", "importlib.util.find_spec('torch')") == "None"
    assert Path(venv.evaluate("crossdock", "crossdock.__file__")).is_relative_to(venv.folder)
    results = json.loads(venv.run(venv.crossdock, *BENCH).stdout)["results"]
    assert results
    assert all(result["bytes_per_second"] > 0 for result in results)


def check_demo(venv, wheel, **variables):
    (torch,) = re.findall(r"^torch==.*", (ROOT / "requirements/demo.txt").read_text(), re.MULTILINE)
    venv.install(torch)
    venv.install(torch, f"{wheel}[demo]")
    done = venv.run(venv.crossdock, "demo", "--random-weights", "--json", HF_HUB_OFFLINE="1", **variables)
    assert json.loads(done.stdout)["matches"] is True


def configure(project, prefix, **options):
    ninja = "-GNinja", f"-DCMAKE_MAKE_PROGRAM={tool('ninja')}"
    return run(tool("cmake"), *ninja, "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=project, **options)


def check_cpp_example(prefix, folder):
    project = shutil.copytree(ROOT / "examples/cpp", folder / "example")
    configure(project, prefix)
    assert f"crossdock_DIR:PATH={prefix}/" in (project / "build/CMakeCache.txt").read_text()
    run(tool("cmake"), "--build", "build", cwd=project)
    output = run(project / "build/write_blocks", cwd=project).stdout
    assert output == "request-7 from prefill-0: cccc........bbbb\n"
