"""`crossdock deep-ep`, run in a new virtual environment that can import this environment's packages."""

import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest


@pytest.fixture
def environment(tmp_path):
    """Returns the new environment's site-packages, and a function that runs its Python."""
    venv.create(tmp_path, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(tmp_path)}))
    (packages / "outer.pth").write_text(
        "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    )
    return packages, lambda *arguments: subprocess.run(
        [tmp_path / "bin" / "python", *arguments], capture_output=True, text=True, cwd=tmp_path
    )


def test_install_gives_our_module_and_uninstall_takes_it_away(environment):
    packages, python = environment
    for _ in range(2):
        assert python("-m", "crossdock", "deep-ep", "install").returncode == 0
    program = "import deep_ep, crossdock.deep_ep as ours; from deep_ep.utils import EventHandle\n"
    assert (
        python("-c", program + "print(deep_ep is ours, EventHandle is ours.EventHandle)").stdout
        == "True True\n"
    )
    assert python("-m", "crossdock", "deep-ep", "uninstall").returncode == 0
    assert not list(packages.glob("deep_ep*"))


@pytest.mark.parametrize("theirs", ["deep_ep/__init__.py", "deep_ep.py"])
def test_a_real_deep_ep_is_never_replaced_or_removed(environment, theirs):
    packages, python = environment
    (packages / theirs).parent.mkdir(exist_ok=True)
    (packages / theirs).write_text("print('the real one')")
    assert "there is a deep_ep already" in python("-m", "crossdock", "deep-ep", "install").stderr
    assert python("-m", "crossdock", "deep-ep", "uninstall").returncode == 1
    assert python("-c", "import deep_ep").stdout == "the real one\n"
