"""The programs that users are shown, which need a GPU."""

import re
import subprocess
import sys

import crossdock
import pytest
from docs.pages import ROOT, blocks

PAGE = ROOT / "docs/device-api.md"

pytestmark = pytest.mark.gpu


def output_of(program):
    return subprocess.check_output([sys.executable, program], text=True).splitlines()


def test_the_example_delivers_the_product():
    printed = output_of(ROOT / "examples/tiled_product.py")
    assert printed == ["1024 tiles came by stores, and the product is right"]


def test_the_pages_triton_program_prints_what_its_comment_says(tmp_path):
    (program,) = blocks(PAGE, "py")
    (tmp_path / "page.py").write_text(program)  # Triton reads a kernel's source from its file.
    assert output_of(tmp_path / "page.py") == re.findall(r"^print\(.*\)  # (.*)$", program, re.MULTILINE)


def test_the_pages_cuda_kernel_compiles(tmp_path):
    (tmp_path / "page.cu").write_text("\n".join(blocks(PAGE, "cuda")))
    options = "-arch=native", "-Werror=all-warnings", f"-I{crossdock.get_include()}"
    subprocess.run(["nvcc", *options, "-c", "page.cu"], cwd=tmp_path, check=True)


def test_triton_moves_no_load_of_a_loop_ahead_of_its_wait():
    import torch

    from device.script_triton import multiply_as_tiles_arrive

    tiles, out = (
        torch.zeros(9, 64, 64, dtype=torch.float16, device="cuda"),
        torch.zeros(64, 64, device="cuda"),
    )
    handle = torch.zeros(8, dtype=torch.uint8, device="cuda")

    def is_pipelined(waits):
        kernel = multiply_as_tiles_arrive.warmup(handle, tiles, out, 8, waits, grid=(1,), num_stages=3)
        return "async_copy" in kernel.asm["ttgir"]

    assert (is_pipelined(False), is_pipelined(True)) == (True, False)
