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
from docs.pages import CURRENT_PAGES, ROOT, blocks, code_spans, each_page, name_of, prose, table_names

README = ROOT / "README.md"


def promised_output(program):
    return re.findall(r"^ *print\(.*\)  # (.*)$", program, re.MULTILINE)


def test_the_readmes_code_prints_what_its_comments_say():
    program = "\n".join(blocks(README, "python"))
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


def programs():
    """A page's blocks continue each other. On a page that has a preamble, each block runs alone."""
    for page in CURRENT_PAGES:
        name, found = name_of(page), blocks(page, "python")
        if name in doc_examples.PREAMBLES:
            yield from (pytest.param(name, block, id=f"{name}-{n}") for n, block in enumerate(found, 1))
        elif found and page != README:
            yield pytest.param(name, "\n".join(found), id=name)


@pytest.mark.parametrize(("page", "program"), list(programs()))
def test_every_other_pages_code_runs(reader, page, program):
    if page == "ray.md":
        pytest.importorskip("ray")
    printed = iter(reader.run(doc_examples.run_block, page, program))
    if page not in doc_examples.PREAMBLES:
        assert [line for line in promised_output(program) if line not in printed] == []


@each_page
def test_every_python_name_exists(reader, page):
    texts = [*code_spans(prose(page)), *table_names(page)]
    paths = {path for text in texts for path in re.findall(r"^\w+(?:\.\w+)+", text)}
    assert reader.run(doc_names.missing, sorted(paths)) == []


@functools.cache
def words_of_the_source():
    files = (
        file
        for folder in ("python", "bindings", "engine", "backends")
        for file in (ROOT / folder).rglob("*.*")
    )
    texts = (file.read_text() for file in files if file.suffix in (".py", ".pyi", ".h", ".cc"))
    return set(re.findall(r"\w+", " ".join(texts)))


@each_page
def test_every_call_argument_and_key_that_heads_a_row_is_in_the_source(page):
    """A single word may be anyone's, so only calls and names in snake case count."""
    names = (re.match(r"\w+(?=\()|[a-z]+(_[a-z]+)+$", name) for name in table_names(page))
    bare = {name[0] for name in names if name and not name[0].startswith("crossdock_")}
    assert bare - words_of_the_source() == set()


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
