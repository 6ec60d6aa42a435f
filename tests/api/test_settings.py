import logging

import crossdock
import pytest


def value_of(name):
    (row,) = [row for row in crossdock.info()["settings"] if row["name"] == name]
    return row["value"]


@pytest.mark.parametrize(
    ("text", "value"),
    [(None, "on"), ("", "on"), ("1", "on"), ("TRUE", "on"), ("0", "off"), ("false", "off"), ("Off", "off")],
)
def test_a_flag_takes_the_usual_spellings(monkeypatch, text, value):
    if text is not None:
        monkeypatch.setenv("CROSSDOCK_SHM_CROSS_MEMORY", text)
    assert value_of("shm_cross_memory") == value


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("CROSSDOCK_SHM_CROSS_MEMORY", "maybe"),
        ("CROSSDOCK_THREADS", "-1"),
        ("CROSSDOCK_THREADS", "2x"),
        ("CROSSDOCK_QUEUE_DEPTH", "0"),
        ("CROSSDOCK_REGISTRATION_CACHE_BYTES", str(2**64)),
        ("CROSSDOCK_TIMEOUT", "nan"),
        ("CROSSDOCK_TIMEOUT", "1e300"),
        ("CROSSDOCK_TRANSPORTS", "tcp,pigeon"),
    ],
)
def test_junk_is_an_error_that_names_the_variable(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=variable):
        crossdock.Endpoint(listen="127.0.0.1")


def test_arguments_beat_variables(monkeypatch):
    monkeypatch.setenv("CROSSDOCK_LISTEN", "127.0.0.2")
    monkeypatch.setenv("CROSSDOCK_TIMEOUT", "2.5")
    monkeypatch.setenv("CROSSDOCK_TRANSPORTS", "tcp, shm")
    with (
        crossdock.Endpoint() as plain,
        crossdock.Endpoint(listen="127.0.0.3", timeout=4, transports=["shm"]) as given,
    ):
        assert (plain.address[:10], plain.timeout, plain.transports) == ("127.0.0.2:", 2.5, ["tcp", "shm"])
        assert (given.address[:10], given.timeout, given.transports) == ("127.0.0.3:", 4, ["shm"])


def test_an_unknown_variable_is_warned_of(monkeypatch, caplog):
    monkeypatch.setenv("CROSSDOCK_TIMEOUTS", "1")
    crossdock.Endpoint(listen="127.0.0.1").close()
    assert "CROSSDOCK_TIMEOUTS is not a setting" in caplog.text


def test_a_signal_handlers_exception_is_not_lost_in_the_log(monkeypatch, endpoint):
    def stop(record):
        raise SystemExit(7)

    def log_then_wait():
        crossdock.info()
        endpoint.notifications(timeout=20)

    monkeypatch.setenv("CROSSDOCK_TIMEOUTS", "1")
    monkeypatch.setattr(logging.getLogger("crossdock"), "filters", [stop])
    with pytest.raises(SystemExit):
        log_then_wait()
