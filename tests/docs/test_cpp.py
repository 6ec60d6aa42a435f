"""docs/cpp.md and docs/device-api.md have every public name of the C++ API and no other. Programs run."""

import os
import re
import shlex
import subprocess

import crossdock
import pytest

from docs import headers
from docs.pages import ROOT, blocks, code_spans, prefix_of, prose, tables

PAGE = ROOT / "docs/cpp.md"
DEVICE_PAGE = ROOT / "docs/device-api.md"


def names_in_tables():
    """A table gives members under a heading such as `Endpoint::`, or beside their type under "Members"."""
    of_kernels = [table for table in tables(DEVICE_PAGE) if prefix_of(table[0])]
    for heading, rows in [*tables(PAGE), *of_kernels]:
        prefix = prefix_of(heading)
        if prefix not in ("", "limits::", "device::"):
            yield prefix.removesuffix("::")
        for row in rows:
            for name in re.findall(r"`(\w[\w:]*)[(`]", row[0] if prefix or heading[0] != "Topic" else ""):
                is_constructor = prefix == f"{name}::"
                if not is_constructor:
                    yield prefix + name
                if heading[1] == "Members":
                    yield from (f"{prefix}{name}::{member}" for member in code_spans(row[1]))


def test_the_tables_have_every_public_name_and_no_other():
    documented, declared = set(names_in_tables()), headers.public_names()
    assert declared - documented == set(), "the page lacks these names"
    assert documented - declared == set(), "the headers lack these names"


def test_every_qualified_name_in_the_text_exists():
    qualified = set(re.findall(r"`(?!std::)(\w+(?:::\w+)+)", prose(PAGE)))
    assert qualified
    assert qualified - headers.public_names() == set()


def test_every_header_that_the_page_names_exists():
    named = set(re.findall(r"<crossdock/(\w+\.h)>", PAGE.read_text()))
    assert named
    assert named <= {header.name for header in headers.FOLDER.iterdir()}


def test_the_program_is_the_example_that_the_install_tests_build():
    assert blocks(PAGE, "cpp")[0] == (ROOT / "examples/cpp/write_blocks.cc").read_text()


@pytest.mark.parametrize("page", [PAGE, ROOT / "docs/channels.md"], ids=lambda page: page.name)
def test_the_code_compiles_against_the_package_and_prints_what_the_page_says(tmp_path, page):
    source, program, prefix = tmp_path / "page.cc", tmp_path / "page", crossdock.cmake_prefix()
    source.write_text("\n".join(blocks(page, "cpp")))
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    library = f"-I{prefix}/include", f"-L{prefix}", f"-Wl,-rpath,{prefix}", "-lcrossdock"
    subprocess.run([*compiler, "-std=c++20", source, "-o", program, *library], check=True)
    printed = subprocess.run([program], capture_output=True, text=True, check=True).stdout
    assert [printed] == blocks(page, "text")
