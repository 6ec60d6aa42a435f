import functools
import os
import shlex
import subprocess
from pathlib import Path

import crossdock
import pytest


@pytest.fixture(scope="session")
def library_for(tmp_path_factory):
    """Compiles script.cu against the installed headers, as a user would."""

    @functools.cache
    def compile_for(gpu):
        library = tmp_path_factory.mktemp("device") / "script.so"
        if gpu:
            compiler = ["nvcc", "-arch=native", "-Xcompiler=-fPIC", "-Werror=all-warnings"]
        else:
            compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-fPIC", "-x", "c++"]
        source = Path(__file__).with_name("script.cu")
        options = "-std=c++17", "-shared", f"-I{crossdock.get_include()}"
        subprocess.run([*compiler, *options, source, "-o", library], check=True)
        return str(library)

    return lambda group: None if group == "triton" else compile_for(group != "cpu")
