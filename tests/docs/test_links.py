"""Every link of a page leads somewhere, and every file that a page names exists."""

import functools
import re

import pytest

from docs.pages import PAGES, ROOT, SOURCE_SUFFIXES, code_spans, each_page, name_of, prose, repository_files

THIRD_PARTY_HEADERS = "dlpack.h", "fmt/format.h"


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link, as its file and its anchor."""
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_has_its_file_and_heading(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@functools.cache
def endings_of_paths():
    """A page may shorten a path from the left, as in `kv/_plan.py`. A folder's path ends with a slash."""
    files = repository_files()
    paths = {*map(str, files), *(f"{folder}/" for file in files for folder in file.parents[:-1])}
    return {path.split("/", cut)[-1] for path in paths for cut in range(path.count("/") + 1)}


def is_repository_path(text):
    """Absolute paths are the system's, and `make` creates build/ and .venv/."""
    if not re.fullmatch(r"[\w.*-]+(/[\w.*-]*)*", text) or text.startswith(("build/", ".venv/")):
        return False
    if text in SOURCE_SUFFIXES or text in THIRD_PARTY_HEADERS:
        return False
    in_a_top_folder = "/" in text and (ROOT / text.partition("/")[0]).is_dir()
    return in_a_top_folder or text.endswith(("/", *SOURCE_SUFFIXES))


def path_exists(pattern):
    matches = re.compile(re.escape(pattern).replace(r"\*", "[^/]*") + "/?").fullmatch
    return any(map(matches, endings_of_paths()))


@each_page
def test_every_path_in_backticks_exists(page):
    words = {word for text in code_spans(prose(page)) for word in text.split()}
    assert [path for path in sorted(filter(is_repository_path, words)) if not path_exists(path)] == []
