"""Lists the public names of the installed C++ headers. It parses only the plain C++ that they use."""

import re

from docs.pages import ROOT

FOLDER = ROOT / "engine/include/crossdock"


def public_text(header):
    """Leaves out comments, and all that is marked "For the engine".

    That mark covers the whole file in a `//` comment, and the rest of its paragraph in a `///` comment.
    """
    if re.search(r"^// For the engine", header, re.MULTILINE):
        return ""
    header = re.sub(r"^( *)/// For the engine.*\n(\1.+\n)*", "", header, flags=re.MULTILINE)
    return re.sub(r"//.*|^#.*|\bCROSSDOCK_API\b|\bpublic:", "", header, flags=re.MULTILINE)


def declarations(text):
    """Splits a scope into pairs: a declaration's head, and its body between braces or None."""
    depth, start, brace = 0, 0, None
    for found in re.finditer(r"[(){};]", text):
        mark, at = found[0], found.start()
        if mark == "{" and depth == 0:
            brace = at
        depth += (mark in "({") - (mark in ")}")
        if depth == 0 and mark in ";}":
            yield (text[start:at], None) if mark == ";" else (text[start:brace], text[brace + 1 : at])
            start = at + 1


def without_template_arguments(head):
    shorter = re.sub(r"<[^<>]*>", " ", head)
    return head if shorter == head else without_template_arguments(shorter)


def variable_names(head):
    """The names in a list such as `int a = 0, b = 0`, which is also the form of an enum's body."""
    return re.findall(r"(\w+)\s*(?:=[^,]*)?(?:,|$)", head.strip())


def names_in(text, scope=""):
    """Qualified names, such as `Transfer::wait`, without constructors, destructors and operators."""
    for written, body in declarations(text):
        head = without_template_arguments(written)
        if re.search(r"\boperator\b|~", head):
            continue
        if found := re.search(r"\bnamespace crossdock(?:::(\w+))?", head):
            yield from names_in(body, f"{found[1]}::" if found[1] else "")
        elif found := re.search(r"\b(enum class|class|struct)\s+(\w+)", head):
            if body is not None:
                name = scope + found[2]
                yield name
                public = body.partition("private:")[0]
                members = variable_names(public) if found[1] == "enum class" else names_in(public)
                yield from (f"{name}::{member}" for member in members if member != found[2])
        elif found := re.match(r"\s*using (\w+)", head) or re.match(r"[^=(]*?(\w+)\(", head):
            yield scope + found[1]
        else:
            yield from (scope + name for name in variable_names(head))


def public_names():
    return {name for header in FOLDER.glob("*.h") for name in names_in(public_text(header.read_text()))}
