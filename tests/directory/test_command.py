"""The `crossdock directory` command."""

import json
import subprocess
import sys

from crossdock.cli import app
from typer.testing import CliRunner

WITHOUT_PYZMQ = """
import sys
sys.modules["zmq"] = None
from crossdock.cli import app, main
app(["--help"], standalone_mode=False)
sys.argv[1:] = ["directory"]
main()
"""


def test_the_command_serves_under_a_key_that_it_made(tmp_path, server_process, connect):
    path = tmp_path / "key"
    arguments = ["directory", f"--new-key={path}", "--json"]
    assert json.loads(CliRunner().invoke(app, arguments).stdout) == {"key_file": str(path)}
    assert path.stat().st_mode & 0o777 == 0o600
    key = path.read_text()
    assert "exists" in str(CliRunner().invoke(app, arguments).exception)

    server = server_process(f"--key-file={path}")
    with connect(server.address, key=key) as client:
        client.register("[red]\x1b[2J\n%s", role="decode", manifest=b"secret")
    server.terminate()
    output, log = server.communicate()
    assert (server.returncode, output) == (0, "")
    assert log.splitlines() == [
        r"crossdock.directory: '[red]\x1b[2J\n%s' joined as 'decode'",
        r"crossdock.directory: '[red]\x1b[2J\n%s' left",
    ]


def test_without_pyzmq_only_the_directory_fails_and_says_what_to_install():
    done = subprocess.run([sys.executable, "-c", WITHOUT_PYZMQ], capture_output=True, text=True)
    assert "directory" in done.stdout
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "needs the module zmq: run `pip install '.[directory]'` in a clone" in line
