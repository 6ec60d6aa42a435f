"""`crossdock deep-ep`: makes `import deep_ep` give crossdock's."""

import importlib.util
import sysconfig
from importlib import metadata
from pathlib import Path

import typer

import crossdock
from crossdock.cli.output import JsonFlag, console, print_json

# One module, not a package: if DeepEP is installed later, its package wins.
NAME = "deep_ep.py"
TEXT = '''"""Written by `crossdock deep-ep install`. Remove it with `crossdock deep-ep uninstall`."""

import sys

import crossdock.deep_ep

sys.modules[__name__] = crossdock.deep_ep
sys.modules[f"{__name__}.utils"] = crossdock.deep_ep.utils
'''

app = typer.Typer(help="Let programs written for DeepEP run on crossdock.", no_args_is_help=True)


def _path() -> Path:
    return Path(sysconfig.get_path("purelib")) / NAME


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(TEXT.partition("\n")[0].encode())


def _report(done: str, as_json: bool) -> None:
    if as_json:
        print_json({done: str(_path())})
    else:
        console.print(f"{done}: {_path()}", soft_wrap=True)


@app.command()
def install(as_json: JsonFlag = False) -> None:
    """Make `import deep_ep` give crossdock.deep_ep in this environment, unless it has a real DeepEP."""
    found = importlib.util.find_spec("deep_ep")
    others = [Path(found.origin)] if found and found.origin else []
    others += [_path()] * _path().exists()
    if others := [path for path in others if not _is_ours(path)]:
        raise crossdock.Error(f"there is a deep_ep already, at {others[0]}; uninstall that first")
    if any(metadata.distributions(name="deep_ep")):
        raise crossdock.Error("DeepEP is installed in this environment; uninstall it first")
    _path().write_text(TEXT)
    _report("installed", as_json)


@app.command()
def uninstall(as_json: JsonFlag = False) -> None:
    """Undo `install`. A real DeepEP is left alone."""
    if not _is_ours(_path()):
        raise crossdock.Error(f"crossdock's deep_ep is not installed at {_path()}")
    _path().unlink()
    _report("uninstalled", as_json)
