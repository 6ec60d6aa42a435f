"""Each example runs, and prints what it promises."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name):
    return subprocess.check_output([sys.executable, EXAMPLES / name], text=True)


def test_the_blocks_example_runs():
    assert "request-7 from prefill: blocks [7, 3, 40]" in output_of("kv_blocks.py")


def test_the_hand_off_example_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # The example writes the directory's key file there.
    assert output_of("kv_handoff.py").splitlines() == [
        "decode-0 has [0.0, 10.0, 20.0, 30.0]",
        "decode-1 has [1.0, 11.0, 21.0, 31.0]",
    ]
