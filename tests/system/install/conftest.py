"""The wheel that the installation tests share."""

import sys

import pytest

pytest.register_assert_rewrite("system.install.tools")

from system.install.tools import ROOT, run  # noqa: E402


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Builds the wheel from the object files of `make build`, so that nothing is compiled again."""
    folder = tmp_path_factory.mktemp("wheel")
    options = "--no-build-isolation", "--no-deps", "-Cbuild-dir=build/dev", f"--wheel-dir={folder}"
    run(sys.executable, "-m", "pip", "wheel", *options, ".", cwd=ROOT)
    (built,) = folder.glob("*.whl")
    return built
