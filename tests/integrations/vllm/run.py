"""Runs a command of vLLM's interpreter with this checkout's crossdock, in a namespace with only loopback.

    run.py VLLM_PYTHON ARGUMENT...

The command gets crossdock with the entry points of pyproject.toml, and a key file of its own. If
VLLM_SOURCE names a folder, the command imports from there first: another vLLM, or SGLang.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import crossdock
from servers import ENVIRONMENT, download_model

ROOT = Path(__file__).parents[3]
PYPROJECT = ROOT / "pyproject.toml"
sys.path.insert(0, str(ROOT))

from benchmarks.isolation import isolate  # noqa: E402


def link_package(folder):
    """An editable installation has its sources in one folder, and its libraries in another."""
    package, record = Path(folder, "crossdock"), Path(folder, "crossdock-0.dist-info")
    package.mkdir()
    for name, path in {
        path.name: path for part in crossdock.__path__ for path in Path(part).iterdir()
    }.items():
        (package / name).symlink_to(path)
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: crossdock\nVersion: 0\n")
    found = re.findall(r'^\[project\.entry-points\."(\S+)"\]\n(\w+) = "(\S+)"', PYPROJECT.read_text(), re.M)
    (record / "entry_points.txt").write_text("".join("[{}]\n{} = {}\n".format(*each) for each in found))


def main(python, *arguments):
    download_model(python)
    isolate()
    with tempfile.TemporaryDirectory() as folder:
        link_package(folder)
        models = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        paths = [*filter(None, [os.environ.get("VLLM_SOURCE")]), folder, str(ROOT / "tests")]
        paths.append(str(Path(__file__).parent))
        ours = {"PYTHONPATH": os.pathsep.join(paths), "HOME": folder, "HF_HOME": models}
        ours["VLLM_CACHE_ROOT"] = str(Path(python).parents[1] / "cache")
        return subprocess.run([python, *arguments], env=os.environ | ENVIRONMENT | ours).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
