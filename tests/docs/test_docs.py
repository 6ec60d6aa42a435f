"""Each page's Python code runs, and each name that it gives exists."""

import contextlib
import functools
import os
import re
import subprocess
import sys

import crossdock
import pytest
import typer
from crossdock.cli import app
from crossdock.metrics import Collector
from harness import network
from harness.process import Process, ProcessSpec

from docs import doc_examples, doc_names
from docs.pages import (
    CURRENT_PAGES,
    DEVELOPER_PAGES,
    ROOT,
    SOURCE_SUFFIXES,
    blocks,
    code_spans,
    each_page,
    name_of,
    prose,
    repository_files,
    table_names,
)

README = ROOT / "README.md"
# How the pages write the integers of a wire format.
WIRE_TYPES = {"u8", "u16", "u32", "u64"}


def program_of(page):
    """A page's Python blocks continue each other."""
    return "\n".join(blocks(page, "python"))


def promised_output(program):
    """A comment at the end of a `print` line gives what that line prints."""
    return re.findall(r"^ *print\(.*\)  # (.*)$", program, re.MULTILINE)


def test_the_readmes_code_prints_what_its_comments_say():
    program = program_of(README)
    promised = promised_output(program)
    environment = os.environ | {"CROSSDOCK_LISTEN": "127.0.0.1"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert promised
    assert (done.returncode, done.stderr, done.stdout.splitlines()) == (0, "", promised)


@pytest.fixture(scope="module")
def reader():
    """A process in a namespace that has the docs' address, and no route out."""
    with contextlib.ExitStack() as stack:
        try:
            host = stack.enter_context(contextlib.closing(network.Host(doc_examples.HOST)))
            host.ip("link", "set", "lo", "up")
            host.ip("address", "add", doc_examples.HOST, "dev", "lo")
        except network.Unavailable as reason:
            pytest.skip(f"cannot make network namespaces: {reason}")
        environment = "env", "CUDA_VISIBLE_DEVICES=", "GLOO_SOCKET_IFNAME=lo"
        process = Process(ProcessSpec(launcher=(*host.launcher, *environment)))
        stack.callback(process.kill)
        yield process


@pytest.mark.parametrize(
    "page", [page for page in CURRENT_PAGES if program_of(page) and page != README], ids=name_of
)
def test_every_other_pages_code_prints_what_its_comments_say(reader, page):
    if page.name == "ray.md":
        pytest.importorskip("ray")
    program = program_of(page)
    printed = reader.run(doc_examples.run_program, name_of(page), program)
    # Searching an iterator consumes it, so the lines must come in order.
    unread = iter(printed)
    assert all(line in unread for line in promised_output(program)), printed


@each_page
def test_every_python_name_exists(reader, page):
    texts = [*code_spans(prose(page)), *table_names(page)]
    paths = {path for text in texts for path in re.findall(r"^\w+(?:\.\w+)+", text)}
    dotted_names = sorted(path for path in paths if not path.endswith(SOURCE_SUFFIXES))
    assert reader.run(doc_names.missing, dotted_names) == []


@functools.cache
def words_in(*folders):
    """The words of the source files in those top-level folders. With no folders, all files count."""
    sources = (file for file in repository_files() if file.suffix != ".md")
    chosen = (file for file in sources if not folders or file.parts[0] in folders)
    return {word for file in chosen for word in re.findall(r"\w+", (ROOT / file).read_text(errors="replace"))}


@each_page
def test_every_call_argument_and_key_that_heads_a_row_is_in_the_source(page):
    """A single word may be anyone's, so only calls and names in snake case count."""
    names = (re.match(r"\w+(?=\()|[a-z]+(_[a-z]+)+$", name) for name in table_names(page))
    bare = {name[0] for name in names if name and not name[0].startswith("crossdock_")}
    assert bare - words_in("python", "bindings", "engine", "backends") == set()


@pytest.mark.parametrize("page", DEVELOPER_PAGES, ids=name_of)
def test_every_identifier_on_a_page_for_developers_is_in_the_source(page):
    identifier = r"[A-Za-z_]\w*(?:(?:::|\.)\w+)*"
    found = (re.match(rf"({identifier})(\(.*\))?$", text) for text in code_spans(prose(page)))
    names = (name[1] for name in found if name and not name[1].endswith(SOURCE_SUFFIXES))
    assert {word for name in names for word in re.findall(r"\w+", name)} - words_in() - WIRE_TYPES == set()


def test_the_docs_name_every_setting_and_no_other():
    text = " ".join(part for page in CURRENT_PAGES for part in (page.read_text(), *table_names(page)))
    build_options = re.findall(r"option\((\w+)", (ROOT / "CMakeLists.txt").read_text())
    documented = set(re.findall(r"\bCROSSDOCK_[A-Z][A-Z_]*", text)) - set(build_options)
    assert documented == {row["variable"] for row in crossdock.info()["settings"]}


def test_every_metric_exists():
    documented = {
        name for page in CURRENT_PAGES for name in table_names(page) if name.startswith("crossdock_")
    }
    real = {family.name + "_total" * (family.type == "counter") for family in Collector().collect()}
    assert documented == real


@each_page
def test_every_command_option_and_make_target_exists(page):
    lines = code_spans(prose(page)) + [
        line.partition("#")[0] for block in blocks(page, "sh") for line in block.splitlines()
    ]
    rules = (ROOT / "Makefile").read_text() + (ROOT / "tests/checks.mk").read_text()
    targets = " ".join(re.findall(r"^([\w -]+):", rules, re.MULTILINE)).split()
    for program, *words in filter(None, map(str.split, lines)):
        if program == "make" and words:
            assert words[0] in targets
        if program == "crossdock":
            command = typer.main.get_command(app)
            while words and getattr(command, "commands", None) and not words[0].startswith("-"):
                command = command.commands[words.pop(0)]
            options = {name for each in command.params for name in each.opts + each.secondary_opts}
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= options | {"--help"}
