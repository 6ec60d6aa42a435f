"""The example, and the error without Ray, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

WITHOUT_RAY = """
import sys
sys.modules["ray"] = None
import crossdock
try:
    import crossdock.ray
except ModuleNotFoundError as error:
    print(error)
"""


@pytest.mark.slow
def test_only_the_transport_needs_ray():
    assert "pip install '.[ray]'" in subprocess.check_output([sys.executable, "-c", WITHOUT_RAY], text=True)


@pytest.mark.usefixtures("unshare")
@pytest.mark.parametrize(
    ("options", "transport"),
    [(["--relay"], "shm"), pytest.param(["--device", "cuda"], "cuda_ipc", marks=pytest.mark.gpu)],
    ids=["relay", "cuda"],
)
@pytest.mark.slow
def test_the_example_sends_each_version_of_the_weights(options, transport):
    pytest.importorskip("ray")
    example = Path(__file__).parents[3] / "examples" / "ray_weights.py"
    output = subprocess.check_output([sys.executable, example, "--toy", "--steps=1", *options], text=True)
    assert output.count("weights verified") == 2
    assert output.count(f"version 2, read over {transport}\n") == 2
