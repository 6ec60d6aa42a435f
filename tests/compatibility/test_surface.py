import ast
import difflib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import crossdock
import pytest

from compatibility import surface

ADVICE = """The public surface has changed.
A line that is gone (-) may break programs written against a release: bring it back, unless its new form
accepts all that the old did. To record an addition (+), run `make record-surface` and commit surface.txt.
"""
EXPORTED = [name for name in crossdock.__all__ if surface.is_native(getattr(crossdock, name))]


def test_the_public_surface_is_the_recorded_one():
    # In another process, since importing some subpackages registers them with torch or Ray.
    program = "import surface; print(surface.describe(), end='')"
    today = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent, text=True)
    recorded = surface.RECORD.read_text()
    lines = difflib.unified_diff(
        recorded.splitlines(), today.splitlines(), "recorded", "today", n=0, lineterm=""
    )
    if difference := "\n".join(lines):
        pytest.fail(ADVICE + difference, pytrace=False)


def declared(name):
    """The stub's functions for an exported name, each with the real one. Special methods are left out."""
    node, real = surface.NATIVE[name], getattr(crossdock, name)
    if isinstance(node, ast.FunctionDef):
        return [(node, real)]
    methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
    return [(each, getattr(real, each.name)) for each in methods if not each.name.startswith("_")]


def real_arguments(function):
    """pybind11 puts a signature in the first line of the docstring."""
    text = getattr(function, "__text_signature__", None)
    text = text.replace("$", "") if text else re.match(r"\w+(\(.*\)) ->", function.__doc__)[1]
    return ast.parse(f"def function{text}: ...").body[0].args


def shape(arguments):
    positional = [each.arg for each in arguments.args if each.arg != "self"]
    keywords = [each.arg for each in arguments.kwonlyargs]
    return positional, keywords, [ast.literal_eval(default) for default in arguments.defaults]


@pytest.mark.parametrize("name", [name for name in EXPORTED if inspect.isclass(getattr(crossdock, name))])
def test_the_stub_has_the_members_and_bases_of_the_native_class(name):
    real, node = getattr(crossdock, name), surface.NATIVE[name]
    members = {each.name for each in node.body if isinstance(each, ast.FunctionDef)}
    assert {each for each in vars(real) if each[0] != "_"} == {each for each in members if each[0] != "_"}
    # Python gives a name to the buffer protocol only from 3.12.
    assert all(hasattr(real, each) for each in members - {"__buffer__"})
    assert [base.__name__ for base in real.__bases__] == ([base.id for base in node.bases] or ["object"])


@pytest.mark.parametrize("name", EXPORTED)
def test_the_stub_has_the_arguments_of_the_native_functions(name):
    for node, function in declared(name):
        is_property = "property" in map(ast.unparse, node.decorator_list)
        assert inspect.isdatadescriptor(function) == is_property, node.name
        if not is_property and not node.args.posonlyargs:
            real = real_arguments(function)
            assert shape(real) == shape(node.args), node.name
            for default, stated in zip(real.kw_defaults, node.args.kw_defaults, strict=True):
                assert stated is None or ast.literal_eval(default) == ast.literal_eval(stated), node.name


def test_an_endpoint_takes_the_arguments_that_the_stub_names():
    (node,) = (each for each in surface.NATIVE["Endpoint"].body if getattr(each, "name", "") == "__new__")
    arguments = dict.fromkeys(each.arg for each in node.args.args[1:] + node.args.kwonlyargs)
    crossdock.Endpoint(**arguments | {"listen": "127.0.0.1"}).close()
