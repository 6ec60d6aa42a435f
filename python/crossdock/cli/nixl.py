"""`crossdock nixl`, which puts the plugin where NIXL finds it."""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import typer

import crossdock
from crossdock.cli.options import JsonFlag
from crossdock.cli.output import print_result, printable

# NIXL's plugin API version does not track its binary interface, so only these releases are trusted.
# `make test-nixl-versions` runs the plugin's tests against the wheel of each.
CHECKED_VERSIONS = ("1.4.1", "1.5.0", "1.5.1", "1.5.2")
PACKAGES = ("nixl_cu12", "nixl_cu13")
PLUGIN = Path(crossdock.cmake_prefix(), "nixl_plugins", "libplugin_CROSSDOCK.so").resolve()
LIBRARIES = PLUGIN.parents[1]
SELF_TEST_SECONDS = 180
NO_NIXL = "NIXL is not installed in this environment"

app = typer.Typer(help="Make crossdock a backend of NIXL, and so of vLLM and SGLang.", no_args_is_help=True)


@dataclass(frozen=True)
class Installation:
    """One NIXL wheel in this environment, and the folder from which it loads plugins."""

    package: str
    version: str
    plugins: Path

    @property
    def links(self) -> dict[Path, Path]:
        """Maps each symbolic link to its target. Unlike copies, links stay right when crossdock is upgraded.

        The plugin finds the engine's libraries through the link named "crossdock".
        """
        return {self.plugins / "crossdock": LIBRARIES, self.plugins / PLUGIN.name: PLUGIN}

    def require_checked_version(self) -> None:
        if self.version not in CHECKED_VERSIONS:
            raise crossdock.Error(
                f"{self.package} is version {self.version}, whose plugin interface has not been checked; "
                f"install one of {', '.join(CHECKED_VERSIONS)}"
            )

    def unlink(self) -> None:
        for link in self.links:
            if link.is_dir() and not link.is_symlink():
                raise crossdock.Error(
                    f"{link} is a folder, not the link that `install` makes; remove it by hand"
                )
            link.unlink(missing_ok=True)


def _find_installations() -> list[Installation]:
    found = []
    for package in PACKAGES:
        for wheel in list(metadata.distributions(name=package))[:1]:
            found.append(
                Installation(
                    package, wheel.version, Path(str(wheel.locate_file(f".{package}.mesonpy.libs/plugins")))
                )
            )
    return found


def _run_self_test(package: str) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "NIXL_PLUGIN_DIR"}
    command = [sys.executable, "-m", "crossdock.cli.nixl_self_test", package]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=SELF_TEST_SECONDS
        )
    except subprocess.TimeoutExpired:
        done = subprocess.CompletedProcess(command, 1, "", f"it didn't end in {SELF_TEST_SECONDS} s")
    if done.returncode != 0:
        last_lines = " / ".join(done.stderr.strip().splitlines()[-3:])
        raise crossdock.Error(
            f"the self-test failed with {package}, so the plugin was removed again: {last_lines}"
        )


def _print_report(action: str, installations: list[Installation], as_json: bool) -> None:
    report = {action: [vars(wheel) | {"plugins": str(wheel.plugins)} for wheel in installations]}
    lines = (f"{wheel.package} {wheel.version}: {action}, in {wheel.plugins}" for wheel in installations)
    print_result(report, printable("\n".join(lines)) or NO_NIXL, as_json)


@app.command()
def install(as_json: JsonFlag = False) -> None:
    """Link the plugin into the installed NIXL, beside UCX, and test it between two processes."""
    if not (installations := _find_installations()):
        raise crossdock.Error(f"{NO_NIXL}: pip install nixl=={CHECKED_VERSIONS[-1]}")
    try:
        for installation in installations:
            # Unlink first: after an upgrade of NIXL to an unchecked version, the old links must go.
            installation.unlink()
            installation.require_checked_version()
            for link, target in installation.links.items():
                link.symlink_to(target)
            _run_self_test(installation.package)
    except BaseException as error:
        for installation in installations:
            with suppress(OSError, crossdock.Error):
                installation.unlink()
        if isinstance(error, OSError) and not isinstance(error, crossdock.Error):
            raise crossdock.Error(
                f"{error}; if NIXL's folder is read-only, see `crossdock nixl path`"
            ) from None
        raise
    _print_report("installed", installations, as_json)


@app.command()
def uninstall(as_json: JsonFlag = False) -> None:
    """Take the plugin out of the installed NIXL."""
    installations = _find_installations()
    for installation in installations:
        installation.unlink()
    _print_report("uninstalled", installations, as_json)


@app.command()
def path(as_json: JsonFlag = False) -> None:
    """Print a folder for NIXL_PLUGIN_DIR. That needs no writing, but hides NIXL's own plugins."""
    for installation in _find_installations():
        installation.require_checked_version()
    print_result({"path": str(PLUGIN.parent)}, str(PLUGIN.parent), as_json)
