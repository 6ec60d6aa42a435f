"""How the CROSSDOCK_* variables and the matching arguments are parsed."""

import logging

import crossdock
import pytest
from crossdock._runtime.address import split_address
from crossdock._runtime.text import is_set

MIB = 1 << 20
# For a setting and the value that `info` must show, the spellings that give that value.
SPELLINGS = {
    ("SHM_CROSS_MEMORY", "on"): ["", "1", "TRUE", "yes", " Y ", "Enabled", '""', "default"],
    ("SHM_CROSS_MEMORY", "off"): ["0", "false", "Off", "No", "'no'", "disable\r"],
    ("TIMEOUT", "90"): ["90", " 90 ", "90s", "90 S", '"90 seconds"', "1.5min", "1m30s", "1 min 30 s", "9e1"],
    ("TIMEOUT", "0.5"): ["0.5", ".5s", "500ms", "500 MS", "500000us", "+0.5"],
    ("STAGING_BYTES", str(96 * MIB)): ["96MiB", "96 mib", "96Mi", "98304 KiB", "100,663,296", "100663296 B"],
    ("REGISTRATION_CACHE_BYTES", str(1536 * MIB)): ["1.5GiB", "1_536 MiB", "0x60000000"],
    ("RDMA_TRAFFIC_CLASS", "106"): ["106", "'106'", "0X6A", "106.0"],
    ("RDMA_GID_INDEX", ""): ["auto", "-1", "  "],
    ("TRANSPORTS", "shm,tcp"): ["SHM,TCP", "shm tcp", " shm ; tcp, ", '"shm","tcp"', "['shm', 'tcp']"],
    ("TRANSPORTS", "cuda_ipc"): ["CUDA-IPC"],
    ("RDMA_DEVICES", "^=mlx5_0:1,mlx5_2"): ["^=mlx5_0:1,mlx5_2", '"^= MLX5_0:1, mlx5_2"'],
}
INVALID = {
    "SHM_CROSS_MEMORY": ["maybe", "2", "on off", "'on"],
    "THREADS": ["-1", "2x", "1.5", "1 2", "4KiB", "0x"],
    "QUEUE_DEPTH": ["0"],
    "REGISTRATION_CACHE_BYTES": [str(2**64), "64MB", "8G", "1,024", "1,5 GiB", "1.5", "GiB", "1GiB 1MiB"],
    "STAGING_BYTES": ["64", "10s"],
    "TIMEOUT": ["nan", "inf", "1e300", "0s", "-1s", "1,5", "1m30", "1s 1s", "10 MiB"],
    "TRANSPORTS": ["tcp,pigeon", ",", "[]", "^tcp"],
    "RDMA_DEVICES": ["^", "mlx5_0,^mlx5_1", "mlx5_0:one", "mlx5_0:1,2", "mlx5_*", "mlx5_0:99999999999"],
    "LISTEN": [":7000", "127.0.0.1: 7000", "7000", "0", "127.1", "0177.0.0.1", "127.0.0.1:70000"],
}


def value_of(variable):
    (row,) = [row for row in crossdock.info()["settings"] if row["variable"] == variable]
    return row["value"]


@pytest.mark.parametrize(("name", "value"), SPELLINGS)
def test_each_spelling_of_a_value_is_accepted(monkeypatch, name, value):
    for text in SPELLINGS[name, value]:
        monkeypatch.setenv(f"CROSSDOCK_{name}", text)
        assert value_of(f"CROSSDOCK_{name}") == value, text


@pytest.mark.parametrize(("name", "text"), [(name, text) for name in INVALID for text in INVALID[name]])
def test_an_invalid_or_ambiguous_value_is_an_error_that_names_the_variable(monkeypatch, name, text):
    monkeypatch.setenv("CROSSDOCK_LISTEN", "127.0.0.1")
    monkeypatch.setenv(f"CROSSDOCK_{name}", text)
    with pytest.raises(ValueError, match=f"CROSSDOCK_{name}"):
        crossdock.Endpoint()


def test_a_variables_name_may_have_any_case_but_only_one_value(monkeypatch):
    monkeypatch.setenv("crossdock_timeout", "3s")
    assert value_of("CROSSDOCK_TIMEOUT") == "3"
    assert is_set("CROSSDOCK_TIMEOUT")
    monkeypatch.setenv("CROSSDOCK_TIMEOUT", "4s")
    with pytest.raises(ValueError, match="crossdock_timeout and CROSSDOCK_TIMEOUT"):
        crossdock.info()


@pytest.mark.parametrize("text", ["", " ", '""', "Auto"])
def test_python_and_the_engine_agree_on_what_is_unset(monkeypatch, text):
    monkeypatch.setenv("CROSSDOCK_TIMEOUT", text)
    assert (value_of("CROSSDOCK_TIMEOUT"), is_set("CROSSDOCK_TIMEOUT")) == ("10", False)


def test_arguments_are_parsed_as_variables_are():
    with crossdock.Endpoint(listen=' "127.0.0.2:0"\n', transports=[" TCP", "Shm, tcp"]) as endpoint:
        assert (endpoint.address[:10], endpoint.transports) == ("127.0.0.2:", ["tcp", "shm"])
    assert split_address(' "127.0.0.2"\n', 7) == ("127.0.0.2", 7)
    with pytest.raises(TypeError, match="must be text"):
        split_address(("127.0.0.2", 7), 7)
    with pytest.raises(ValueError, match="transports is empty"):
        crossdock.Endpoint(listen="127.0.0.1", transports=[" "])
    for text in INVALID["LISTEN"]:
        with pytest.raises(ValueError, match=r"^listen has a bad address"):
            crossdock.Endpoint(listen=text)
        with pytest.raises(ValueError, match="HOST:PORT"):
            split_address(text, 7)


def test_a_device_list_that_leaves_no_port_is_a_warning_and_a_problem(monkeypatch, caplog):
    monkeypatch.setenv("CROSSDOCK_RDMA_DEVICES", "=absent_0")
    crossdock.Endpoint(listen="127.0.0.1").close()
    (warning,) = caplog.messages
    assert warning.startswith("rdma can't be used")
    assert "CROSSDOCK_RDMA_DEVICES" in warning
    (problem,) = (each for each in crossdock.info()["problems"] if each["name"] == "rdma_settings")
    assert "CROSSDOCK_RDMA_DEVICES==absent_0" in problem["detail"]


def test_arguments_override_variables(monkeypatch):
    monkeypatch.setenv("CROSSDOCK_LISTEN", "127.0.0.2")
    monkeypatch.setenv("CROSSDOCK_TIMEOUT", "2.5")
    monkeypatch.setenv("CROSSDOCK_TRANSPORTS", "tcp, shm")
    with (
        crossdock.Endpoint() as plain,
        crossdock.Endpoint(listen="127.0.0.3", timeout=4, transports=["shm"]) as given,
    ):
        assert (plain.address[:10], plain.timeout, plain.transports) == ("127.0.0.2:", 2.5, ["tcp", "shm"])
        assert (given.address[:10], given.timeout, given.transports) == ("127.0.0.3:", 4, ["shm"])


def test_an_unknown_variable_logs_a_warning(monkeypatch, caplog):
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


def test_transports_may_be_one_string():
    with crossdock.Endpoint(listen="127.0.0.1", transports="TCP, shm") as endpoint:
        assert endpoint.transports == ["tcp", "shm"]
