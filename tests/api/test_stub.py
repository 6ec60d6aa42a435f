"""`_native.pyi` matches the native module.

`mypy.stubtest` cannot replace these tests. It reads signatures through `inspect`, which finds none on a
pybind11 function, so it accepts a stub with wrong or missing arguments.
"""

import ast
import inspect
import re
from pathlib import Path

import crossdock
import pytest

STUB = ast.parse(Path(crossdock.__file__).with_name("_native.pyi").read_text())
NATIVE = {node.name: node for node in STUB.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
EXPORTED = [
    name for name in crossdock.__all__ if getattr(crossdock, name) is getattr(crossdock._native, name, None)
]


def declared(name):
    """Pairs each of the stub's functions for an exported name with the real one. Skips special methods."""
    node, real = NATIVE[name], getattr(crossdock, name)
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
    real, node = getattr(crossdock, name), NATIVE[name]
    members = {each.name for each in node.body if isinstance(each, ast.FunctionDef)}
    assert {each for each in vars(real) if each[0] != "_"} == {each for each in members if each[0] != "_"}
    # A class with the buffer protocol has `__buffer__` only from Python 3.12.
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
    (node,) = (each for each in NATIVE["Endpoint"].body if getattr(each, "name", "") == "__new__")
    arguments = dict.fromkeys(each.arg for each in node.args.args[1:] + node.args.kwonlyargs)
    crossdock.Endpoint(**arguments | {"listen": "127.0.0.1"}).close()
