"""When no key is given, only the user who started a directory can use it."""

import os
from concurrent.futures import ThreadPoolExecutor

import crossdock
import pytest
import zmq
from crossdock.directory import Client, Server, new_key
from crossdock.directory._key_file import make_default_key_file, read_key
from harness.waiting import MAX_WAIT

from directory.conftest import names


def move_to_another_home(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "other"))


def test_the_default_key_is_a_private_file_that_either_side_makes(serve, connect, key_file):
    address = serve(key=new_key()).address
    connect(address)
    assert (key_file.stat().st_mode & 0o777, key_file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    key_file.unlink()
    address = serve().address
    assert list(key_file.parent.iterdir()) == [key_file]
    connect(address).register("a", role="decode")
    assert names(connect(address, key=key_file.read_text()).find()) == ["a"]


def test_those_who_race_to_make_the_key_get_the_same():
    with ThreadPoolExecutor(16) as threads:
        assert len(set(threads.map(lambda _: read_key(make_default_key_file()), range(16)))) == 1


def test_a_client_without_a_key_is_not_served(serve):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            socket.connect(f"tcp://{serve().address}")
            socket.send(b"")
            assert monitor.poll(1000 * MAX_WAIT)
            socket.disable_monitor()
        assert not socket.poll(0)


def test_a_client_with_a_key_file_of_its_own_is_told_what_to_do(serve, connect, tmp_path, monkeypatch):
    address = serve().address
    move_to_another_home(tmp_path, monkeypatch)
    with pytest.raises(crossdock.Timeout, match=r"copy the server's .*directory\.key .* or give both a key"):
        connect(address, timeout=0.2).register("stranger", role="decode")


def test_a_client_on_another_host_works_once_the_file_is_copied(
    serve, connect, key_file, tmp_path, monkeypatch
):
    address = serve().address
    move_to_another_home(tmp_path, monkeypatch)
    monkeypatch.setattr("crossdock.directory._address.Address.is_loopback", lambda _: False)
    with pytest.raises(ValueError, match=r"copy the file .*directory\.key .* or give both sides a key"):
        Client(address)
    key_file.parent.rename(tmp_path / "other" / ".crossdock")
    assert connect(address).find(count=0) == []


def test_a_key_file_that_others_can_read_is_refused(key_file):
    make_default_key_file().chmod(0o644)
    for side in (Server, Client):
        with pytest.raises(PermissionError, match="chmod 600"):
            side("127.0.0.1")


def test_a_key_file_that_another_user_planted_is_refused(tmp_path, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    (tmp_path / "TMPDIR" / f"crossdock-directory-{other}.key").write_text(new_key())
    with pytest.raises(PermissionError, match="another user's"):
        Server()


def test_a_user_without_a_home_needs_no_set_up(serve, connect, tmp_path):
    (tmp_path / "HOME").rmdir()
    assert connect(serve().address).find(count=0) == []
    (path,) = (tmp_path / "TMPDIR").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_may_be_saved_by_any_editor(tmp_path, encoding):
    key, path = new_key(), tmp_path / "key"
    path.write_bytes(f" {key.upper()}\r\n\r\n".encode(encoding))
    assert read_key(path) == read_key(str(path)) == key
    path.write_bytes(key[1:].encode(encoding))
    with pytest.raises(ValueError, match=f"the key in '{path}' must be 64 hex digits"):
        read_key(path)
