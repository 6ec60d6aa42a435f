"""The README's code runs as it stands, and the docs' links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_code_prints_what_its_comments_say():
    program = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL))
    promised = re.findall(r"^print\(.*\)  # (.*)$", program, re.MULTILINE)
    environment = os.environ | {"CROSSDOCK_LISTEN": "127.0.0.1"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert promised
    assert (done.returncode, done.stderr, done.stdout.splitlines()) == (0, "", promised)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_file_and_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
