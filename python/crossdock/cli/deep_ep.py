"""`crossdock deep-ep`, which makes `import deep_ep` load `crossdock.deep_ep`."""

import importlib.util
import sysconfig
from importlib import metadata
from pathlib import Path

import typer

import crossdock
from crossdock.cli.options import JsonFlag
from crossdock.cli.output import print_result, printable

# Python prefers a package to a module of the same name, so a real DeepEP that is installed later wins.
SHIM_NAME = "deep_ep.py"
SHIM_SOURCE = '''"""Written by `crossdock deep-ep install`. Remove it with `crossdock deep-ep uninstall`."""

import sys

import crossdock.deep_ep

sys.modules[__name__] = crossdock.deep_ep
sys.modules[f"{__name__}.utils"] = crossdock.deep_ep.utils
'''

app = typer.Typer(help="Let programs written for DeepEP run on crossdock.", no_args_is_help=True)


def _shim_path() -> Path:
    return Path(sysconfig.get_path("purelib")) / SHIM_NAME


def _is_shim(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(SHIM_SOURCE.partition("\n")[0].encode())


def _print_report(action: str, as_json: bool) -> None:
    print_result({action: str(_shim_path())}, f"{action}: {printable(str(_shim_path()))}", as_json)


@app.command()
def install(as_json: JsonFlag = False) -> None:
    """Make `import deep_ep` give crossdock.deep_ep in this environment, unless it has a real DeepEP."""
    found = importlib.util.find_spec("deep_ep")
    others = [Path(found.origin)] if found and found.origin else []
    if _shim_path().exists():
        others.append(_shim_path())
    if others := [path for path in others if not _is_shim(path)]:
        raise crossdock.Error(f"there is a deep_ep already, at {others[0]}; uninstall that first")
    if any(metadata.distributions(name="deep_ep")):
        raise crossdock.Error("DeepEP is installed in this environment; uninstall it first")
    _shim_path().write_text(SHIM_SOURCE)
    _print_report("installed", as_json)


@app.command()
def uninstall(as_json: JsonFlag = False) -> None:
    """Undo `install`. A real DeepEP is left alone."""
    if not _is_shim(_shim_path()):
        raise crossdock.Error(f"crossdock's deep_ep is not installed at {_shim_path()}")
    _shim_path().unlink()
    _print_report("uninstalled", as_json)
