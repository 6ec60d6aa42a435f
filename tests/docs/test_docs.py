"""Each page's code runs, each name that it gives exists, and each link leads somewhere."""

import contextlib
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import crossdock
import pytest
import typer
from crossdock.cli import app
from crossdock.metrics import Collector
from harness import network
from harness.process import Process, ProcessSpec

from docs import doc_examples, doc_names

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_readmes_code_prints_what_its_comments_say():
    program = "\n".join(blocks(PAGES[0], "python"))
    promised = re.findall(r"^print\(.*\)  # (.*)$", program, re.MULTILINE)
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
    ("page", "block"),
    [
        pytest.param(page.name, block, id=f"{page.name}-{number}")
        for page in PAGES[1:]
        for number, block in enumerate(blocks(page, "python"), 1)
    ],
)
def test_every_other_pages_code_runs(reader, page, block):
    if page == "ray.md":
        pytest.importorskip("ray")
    reader.run(doc_examples.run_block, page, block)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_every_link_has_its_file_and_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def table_names(page):
    """Those in each table's first column. A heading such as `routed.` or `CROSSDOCK_` is their prefix."""
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        heading, _, *cells = (row.split("|")[1].strip() for row in table.splitlines())
        prefix = heading.strip("`") if re.fullmatch(r"`[\w.]+[._]`", heading) else ""
        yield from (prefix + name for cell in cells for name in re.findall(r"`([^`]+)`", cell))


@each_page
def test_every_python_name_exists(reader, page):
    texts = [*code_spans(page), *table_names(page)]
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
    text = " ".join(part for page in PAGES for part in (page.read_text(), *table_names(page)))
    build_options = re.findall(r"option\((\w+)", (ROOT / "CMakeLists.txt").read_text())
    documented = set(re.findall(r"\bCROSSDOCK_[A-Z][A-Z_]*", text)) - set(build_options)
    assert documented == {row["variable"] for row in crossdock.info()["settings"]}


def test_every_metric_exists():
    documented = {name for page in PAGES for name in table_names(page) if name.startswith("crossdock_")}
    real = {family.name + "_total" * (family.type == "counter") for family in Collector().collect()}
    assert documented == real


@each_page
def test_every_command_option_and_make_target_exists(page):
    lines = code_spans(page) + [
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
