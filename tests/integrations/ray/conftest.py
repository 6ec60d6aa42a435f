"""One cluster, in a network namespace with no route out. A test that takes `actors` runs in its driver."""

import inspect
import os
import subprocess
import tempfile

import pytest
from harness.process import Process, ProcessSpec


@pytest.fixture(scope="session")
def unshare():
    command = ("unshare", "--net", *(("--user", "--map-root-user") if os.geteuid() else ()))
    tried = subprocess.run([*command, "true"], capture_output=True, text=True)
    if tried.returncode != 0:
        pytest.skip(f"cannot make network namespaces: {tried.stderr.strip()}")
    return command


@pytest.fixture(scope="module")
def actors(unshare):
    from integrations.ray import driver

    # Under tmp_path, the names of Ray's sockets would be too long.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as scratch:
        process = Process(ProcessSpec(launcher=unshare))
        try:
            yield process.run(driver.Actors, scratch)
            process.run(driver.stop)
        finally:
            process.kill()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.function).parameters
    if "actors" not in names:
        return None
    from integrations.ray import driver

    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    if failure := arguments["actors"].process.run(driver.attempt, pyfuncitem.function, **arguments):
        pytest.fail(failure, pytrace=False)
    return True
