"""Finds the project's Markdown pages, and takes them apart."""

import functools
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# The changelog names what has been removed, so only its links are checked.
CURRENT_PAGES = [page for page in PAGES if page.name != "CHANGELOG.md"]
DEVELOPER_PAGES = [
    page
    for page in PAGES
    if page.parent.name == "internals" or page.name in ("CONTRIBUTING.md", "architecture.md")
]
SOURCE_SUFFIXES = ".cc", ".cmake", ".cu", ".h", ".md", ".mk", ".py", ".pyi", ".toml"


@functools.cache
def repository_files():
    """The files that git tracks or would track, relative to the root."""
    command = "git", "ls-files", "--cached", "--others", "--exclude-standard"
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return [Path(name) for name in listed.splitlines() if (ROOT / name).is_file()]


def name_of(page):
    """Such as "README.md", "api.md" or "internals/hand-offs.md"."""
    return str(page.relative_to(ROOT)).removeprefix("docs/")


each_page = pytest.mark.parametrize("page", CURRENT_PAGES, ids=name_of)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    """The page without its code blocks."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def tables(page):
    """Each table as its heading and its rows, which are lists of cells."""
    for table in re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE):
        heading, _, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines())
        yield heading, rows


def prefix_of(heading):
    """A first heading such as `routed.`, `CROSSDOCK_` or `Endpoint::` is the prefix of the names below it."""
    return heading[0].strip("`") if re.fullmatch(r"`[\w.]+(\.|_|::)`", heading[0]) else ""


def table_names(page):
    """The code spans in the first column of each table, with their prefixes."""
    return [
        prefix_of(heading) + name
        for heading, rows in tables(page)
        for row in rows
        for name in code_spans(row[0])
    ]
