"""Builds and runs the bare copy loops, which move the same blocks with no checks and no protocol."""

import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.workload import LARGE, POOL_BYTES, SMALL, Results

HERE = Path(__file__).parent
COMMANDS = {
    "cpu": [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-march=native", str(HERE / "plain_host.cc")],
    "cuda": ["nvcc", "-std=c++20", "-O2", "-arch=native", str(HERE / "plain_gpu.cu")],
}


def measure(device: str) -> Results:
    results: Results = {}
    with tempfile.TemporaryDirectory() as folder:
        program = os.path.join(folder, "plain")
        subprocess.run([*COMMANDS[device], f"-I{HERE.parent}", "-o", program], check=True)
        for case in (SMALL, LARGE):
            arguments = [program, str(POOL_BYTES), str(case.size), str(case.count)]
            for line in subprocess.check_output(arguments, text=True, timeout=300).splitlines():
                loop, op, seconds = line.split("\t")
                results[f"plain: {loop}", op, case.name] = float(seconds)
    return results
