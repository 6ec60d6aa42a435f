"""Lists what programs may rely on. Running this file writes the list to surface.txt."""

import ast
import dataclasses
import importlib
import inspect
import re
import sys
import textwrap
from enum import Enum
from pathlib import Path

import crossdock
import numpy as np
import typer
from crossdock._diagnosis import Problem
from crossdock.cli import app
from crossdock.metrics import Collector

RECORD = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]
STUB = ast.parse(Path(crossdock.__file__).with_name("_native.pyi").read_text())
NATIVE = {node.name: node for node in STUB.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
# Special methods that no caller names or relies on.
UNLISTED = {"__repr__", "__str__", "__del__", "__post_init__"}
# Only the library makes these, so their constructors are its own.
RETURNED = {"Counterpart", "EPHandle", "HandOff", "Outgoing", "Pending", "Routed", "Watch"}


def is_public(name):
    return name not in UNLISTED and (not name.startswith("_") or name.endswith("__"))


def public_modules():
    folder = Path(crossdock.__file__).parent
    found = [path.stem for path in folder.glob("*.py")] + [
        path.parent.name for path in folder.glob("*/__init__.py")
    ]
    names = [f"crossdock.{name}" for name in found if name != "cli" and not name.startswith("_")]
    return [crossdock, *map(importlib.import_module, sorted(names))]


def is_native(thing):
    return thing is getattr(crossdock._native, thing.__name__, None)


def parse(thing):
    """Signatures come from the source, which reads the same in every version of Python."""
    if is_native(thing):
        return NATIVE[thing.__name__]
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def signature(node, namespace):
    """A default that is a named constant is shown by its value."""
    for defaults in node.args.defaults, node.args.kw_defaults:
        for index, default in enumerate(defaults):
            if isinstance(default, ast.Name) and isinstance(namespace.get(default.id), int | float | str):
                defaults[index] = ast.Constant(namespace[default.id])
    marks = {ast.unparse(decorator).rpartition(".")[2] for decorator in node.decorator_list}
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    if marks & {"property", "cached_property"}:
        return result.replace(" ->", ":", 1)
    kinds = sorted(marks & {"staticmethod", "classmethod", "setter", "contextmanager"})
    kinds += ["async"] * isinstance(node, ast.AsyncFunctionDef)
    return f"({ast.unparse(node.args)}){result}" + "".join(f" [{kind}]" for kind in kinds)


def attributes_set_by(node):
    for part in ast.walk(node):
        stored = isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store)
        if stored and ast.unparse(part.value) == "self":
            yield part.attr


def members_of(kind):
    """Pairs of a name and its description."""
    for node in parse(kind).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, signature(node, vars(sys.modules[kind.__module__]))
            if node.name == "__init__":
                yield from ((name, "") for name in attributes_set_by(node))
        elif isinstance(node, ast.AnnAssign):
            default = f" = {ast.unparse(node.value)}" if node.value else ""
            yield ast.unparse(node.target), f": {ast.unparse(node.annotation)}{default}"
        elif isinstance(node, ast.Assign):
            yield from ((ast.unparse(target), "") for target in node.targets)


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "crossdock"


def class_lines(path, kind, exported):
    hidden = [base for base in kind.__mro__[1:] if is_ours(base) and base not in exported]
    bases = [base for each in (kind, *hidden) for base in each.__bases__ if base not in hidden]
    names = [base.__name__ for base in bases if base.__name__ not in ("object", "pybind11_object")]
    yield f"class {path}" + (f"({', '.join(names)})" if names else "")
    if dataclasses.is_dataclass(kind):
        yield f"{path}({', '.join(field.name for field in dataclasses.fields(kind) if field.init)})"
    elif hasattr(kind, "_fields"):
        yield f"{path}({', '.join(kind._fields)})"
    members = []
    for each in kind, *hidden:
        overridden = {name for name, _ in members}
        members += [member for member in members_of(each) if member[0] not in overridden]
    if kind.__name__ in RETURNED:
        members = [member for member in members if member[0] != "__init__"]
    yield from sorted({f"{path}.{name}{rest}" for name, rest in members if is_public(name)})


def module_lines(module, exported):
    for name in sorted(module.__all__):
        path, thing = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.ismodule(thing):
            yield from module_lines(thing, exported)
        elif inspect.isclass(thing):
            yield from class_lines(path, thing, exported)
        elif inspect.isroutine(thing):
            yield path + signature(parse(thing), vars(sys.modules[thing.__module__]))
        else:
            yield f"{path} = {thing!r}"


def python_lines():
    modules = public_modules()
    things = (getattr(module, name) for module in modules for name in module.__all__)
    exported = set(filter(inspect.isclass, things))
    for module in modules:
        yield from module_lines(module, exported)
        if hasattr(module, "__version__") and "__version__" not in module.__all__:
            yield f"{module.__name__}.__version__"


def header_lines():
    """Without comments, private members, and the files and paragraphs that are marked as the engine's."""
    for header in sorted((ROOT / "engine/include/crossdock").glob("*.h")):
        text = header.read_text()
        if re.search(r"^// For the engine", text, re.MULTILINE):
            continue
        text = re.sub(r"/// For the engine.*?(?=^$|^};)|^ private:.*?(?=^};)", "", text, flags=re.M | re.S)
        for line in text.splitlines():
            if (code := " ".join(line.partition("//")[0].split())) and not code.startswith("#"):
                yield f"{header.name}: {code}"


def command_lines(path, command):
    yield path
    for parameter in sorted(command.params, key=lambda each: each.opts):
        words = [path, "/".join(parameter.opts + parameter.secondary_opts)]
        if not getattr(parameter, "is_flag", False):
            choices = type(parameter.default) if isinstance(parameter.default, Enum) else ()
            words.append("|".join(str(choice.value) for choice in choices) or "VALUE")
        words += ["..."] * parameter.multiple + ["(required)"] * parameter.required
        if parameter.default is not None and parameter.default is not False:
            words.append(f"= {getattr(parameter.default, 'value', parameter.default)!r}")
        yield " ".join(words)
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(f"{path} {name}", inner)


def setting_lines():
    for row in sorted(crossdock.info()["settings"], key=lambda each: each["variable"]):
        yield f"{row['variable']}: {row['type']} = {row['default']!r}"


def key_lines(path, value):
    if not isinstance(value, dict) or not any(isinstance(key, str) for key in value):
        yield f"{path}: {type(value).__name__}"
        return
    for key in sorted(value):
        yield from key_lines(f"{path}[{key!r}]", value[key])


def stats_lines():
    options = {"listen": "127.0.0.1", "transports": ["tcp"]}
    with crossdock.Endpoint(**options) as owner, crossdock.Endpoint(**options) as holder:
        ticket = owner.export(np.zeros(8))
        remote = holder.open(ticket)
        holder.write(np.ones(8), remote).wait()
        owner.revoke(ticket)
        crossdock.wait([holder.write(np.ones(8), remote)])
        yield from key_lines("stats()", holder.stats())
        for family in Collector().collect():
            labels = {label for sample in family.samples for label in sample.labels}
            yield f"{family.type} {family.name}" + "".join(f" {label}" for label in sorted(labels))


def info_lines():
    """A list may be empty on this machine, so the keys of its rows come from the source."""
    yield from key_lines("info()", crossdock.info())
    source = (ROOT / "bindings/python/reports.cc").read_text()
    for kind, body in re.findall(r"py::dict row\(const (\w+Info)&(.*?)^}", source, re.M | re.S):
        yield f"{kind}: " + ", ".join(re.findall(r'"(\w+)"_a', body))
    yield f"Problem: {', '.join(Problem._fields)}"


def describe():
    sections = {
        "Python": python_lines(),
        "C++": header_lines(),
        "Command line": command_lines("crossdock", typer.main.get_command(app)),
        "Settings": setting_lines(),
        "Endpoint.stats() and the metrics, after a write over TCP and a refused one": stats_lines(),
        "crossdock.info()": info_lines(),
    }
    return "\n".join("\n".join([f"# {title}", *lines, ""]) for title, lines in sections.items())


if __name__ == "__main__":
    RECORD.write_text(describe())
