"""`crossdock nixl`: puts the plugin where NIXL finds it."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import typer

import crossdock
from crossdock import _native
from crossdock.cli.output import JsonFlag, console, print_json

# NIXL's own version number for plugins doesn't follow its binary interface, so only these are trusted.
CHECKED_VERSIONS = ("1.5.1", "1.5.2")
PACKAGES = ("nixl_cu12", "nixl_cu13")
LIBRARIES = Path(_native.__file__).resolve().parent
PLUGIN = LIBRARIES / "nixl_plugins" / "libplugin_CROSSDOCK.so"

app = typer.Typer(help="Make crossdock a backend of NIXL, and so of vLLM and SGLang.", no_args_is_help=True)


@dataclass(frozen=True)
class Installation:
    package: str
    version: str
    plugins: Path

    @property
    def links(self) -> dict[Path, Path]:
        """The plugin finds the engine through the first. Links follow crossdock when it is upgraded."""
        return {self.plugins / "crossdock": LIBRARIES, self.plugins / PLUGIN.name: PLUGIN}

    def require_checked(self) -> None:
        if self.version not in CHECKED_VERSIONS:
            raise crossdock.Error(
                f"{self.package} is version {self.version}, whose plugin interface has not been checked; "
                f"install {' or '.join(CHECKED_VERSIONS)}"
            )

    def unlink(self) -> None:
        for link in self.links:
            if link.is_dir() and not link.is_symlink():
                raise crossdock.Error(
                    f"{link} is a folder, not the link that `install` makes; remove it by hand"
                )
            link.unlink(missing_ok=True)


def _installations() -> list[Installation]:
    found = []
    for package in PACKAGES:
        for wheel in list(metadata.distributions(name=package))[:1]:
            found.append(
                Installation(
                    package, wheel.version, Path(str(wheel.locate_file(f".{package}.mesonpy.libs/plugins")))
                )
            )
    return found


def _self_test(package: str) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "NIXL_PLUGIN_DIR"}
    command = [sys.executable, "-m", "crossdock.cli.nixl_self_test", package]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    except subprocess.TimeoutExpired:
        done = subprocess.CompletedProcess(command, 1, "", "it didn't end in three minutes")
    if done.returncode != 0:
        last_words = " / ".join(done.stderr.strip().splitlines()[-3:])
        raise crossdock.Error(
            f"the self-test failed with {package}, so the plugin was removed again: {last_words}"
        )


def _report(done: str, installations: list[Installation], as_json: bool) -> None:
    if as_json:
        print_json({done: [vars(one) | {"plugins": str(one.plugins)} for one in installations]})
        return
    for one in installations:
        console.print(f"{one.package} {one.version}: {done}, in {one.plugins}", soft_wrap=True)


@app.command()
def install(as_json: JsonFlag = False) -> None:
    """Link the plugin into the installed NIXL, beside UCX, and test it between two processes."""
    if not (installations := _installations()):
        raise crossdock.Error(
            f"NIXL is not installed in this environment: pip install nixl=={CHECKED_VERSIONS[-1]}"
        )
    try:
        for installation in installations:
            installation.unlink()  # first, since NIXL may have been upgraded under it
            installation.require_checked()
            for link, target in installation.links.items():
                link.symlink_to(target)
            _self_test(installation.package)
    except BaseException as error:
        for installation in installations:
            with suppress(OSError, crossdock.Error):
                installation.unlink()
        if isinstance(error, OSError) and not isinstance(error, crossdock.Error):
            raise crossdock.Error(
                f"{error}; if NIXL's folder is read-only, see `crossdock nixl path`"
            ) from None
        raise
    _report("installed", installations, as_json)


@app.command()
def uninstall(as_json: JsonFlag = False) -> None:
    """Take the plugin out of the installed NIXL."""
    installations = _installations()
    for installation in installations:
        installation.unlink()
    _report("uninstalled", installations, as_json)


@app.command()
def path(as_json: JsonFlag = False) -> None:
    """Print a folder for NIXL_PLUGIN_DIR. That needs no writing, but hides NIXL's own plugins."""
    for installation in _installations():
        installation.require_checked()
    if as_json:
        print_json({"path": str(PLUGIN.parent)})
    else:
        print(PLUGIN.parent)
