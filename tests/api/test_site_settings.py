"""A site's choices for UCX and NCCL are the defaults of the RDMA settings."""

import os

import crossdock
import pytest
from cli.running import run

# The variable, its text, the setting, and the setting's value.
CHOICES = [
    ("NCCL_IB_HCA", "^mlx5_2", "rdma_devices", "^mlx5_2"),
    ("UCX_NET_DEVICES", "mlx5_0:1,eth0,mlx5_1:1", "rdma_devices", "=mlx5_0:1,mlx5_1:1"),
    ("UCX_NET_DEVICES", "^mlx5_0:1", "rdma_devices", "^=mlx5_0:1"),
    ("NCCL_IB_GID_INDEX", "3", "rdma_gid_index", "3"),
    ("UCX_IB_GID_INDEX", "5", "rdma_gid_index", "5"),
    ("NCCL_IB_SL", "1", "rdma_service_level", "1"),
    ("UCX_IB_SL", "2", "rdma_service_level", "2"),
    ("NCCL_IB_TC", "160", "rdma_traffic_class", "160"),
    ("UCX_IB_TRAFFIC_CLASS", "0", "rdma_traffic_class", "0"),
    ("NCCL_IB_PKEY", "1", "rdma_pkey_index", "1"),
    ("UCX_IB_PKEY", "0x12", "rdma_pkey", "18"),
    ("NCCL_IB_PCI_RELAXED_ORDERING", "0", "rdma_relaxed_ordering", "off"),
    ("UCX_IB_PCI_RELAXED_ORDERING", "n", "rdma_relaxed_ordering", "off"),
]


@pytest.fixture(autouse=True)
def configuration_file(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("NCCL_", "UCX_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    return tmp_path / "nccl.conf"


def setting(name):
    (row,) = (row for row in crossdock.info()["settings"] if row["name"] == name)
    return row["value"], row["site"]


@pytest.mark.parametrize(("variable", "text", "name", "value"), CHOICES)
def test_a_sites_choice_is_the_default(monkeypatch, variable, text, name, value):
    monkeypatch.setenv(variable, text)
    assert setting(name) == (value, f"{variable}={text}")


def test_a_variable_that_chooses_nothing_leaves_the_default(monkeypatch, caplog):
    before = crossdock.info()["settings"]
    unset = {"NCCL_IB_SL": "-1", "UCX_IB_TRAFFIC_CLASS": "auto", "UCX_NET_DEVICES": "eth0"}
    for variable, text in (unset | {"NCCL_IB_PCI_RELAXED_ORDERING": "2"}).items():
        monkeypatch.setenv(variable, text)
    assert (crossdock.info()["settings"], caplog.messages) == (before, [])


def test_the_user_overrides_ucx_which_overrides_nccl_and_its_file(monkeypatch, configuration_file):
    configuration_file.write_text("NCCL_IB_TC=1\n")
    assert setting("rdma_traffic_class") == ("1", f"NCCL_IB_TC=1 in {configuration_file}")
    for value, variable in enumerate(
        ["NCCL_IB_TC", "UCX_IB_TRAFFIC_CLASS", "CROSSDOCK_RDMA_TRAFFIC_CLASS"], 2
    ):
        monkeypatch.setenv(variable, str(value))
        assert setting("rdma_traffic_class")[0] == str(value)
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5_0")
    monkeypatch.setenv("CROSSDOCK_RDMA_DEVICES", "all")
    assert setting("rdma_devices") == ("", "")
    monkeypatch.setenv("UCX_IB_PKEY", "0x12")
    monkeypatch.setenv("CROSSDOCK_RDMA_PKEY_INDEX", "2")
    assert setting("rdma_pkey") == ("", "")


@pytest.mark.parametrize(
    "contents",
    [
        b"\xef\xbb\xbfNCCL_IB_TC=96\r\n",
        b'#NCCL_IB_TC=4\n\n NCCL_IB_TC = "96" # Lossless.',
        b"x\nNCCL_IB_TC=96",
    ],
)
def test_nccls_file_is_read_as_people_write_it(configuration_file, contents):
    configuration_file.write_bytes(contents)
    assert setting("rdma_traffic_class")[0] == "96"


def test_a_sites_value_that_is_of_no_use_is_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("UCX_IB_SL", "99")
    monkeypatch.setenv("NCCL_IB_SL", "3")
    assert setting("rdma_service_level")[0] == "3"
    assert caplog.messages[0].startswith("UCX_IB_SL=99 is ignored")


def test_a_sites_devices_do_not_ask_for_rdma(monkeypatch, caplog):
    monkeypatch.setenv("NCCL_IB_HCA", "=absent_0")
    crossdock.Endpoint(listen="127.0.0.1").close()
    assert caplog.messages == []


def test_the_command_shows_where_a_value_comes_from(monkeypatch):
    monkeypatch.setenv("NCCL_IB_TC", "160")
    assert "NCCL_IB_TC=160" in run("info").stdout


@pytest.mark.parametrize(
    ("variable", "text", "retry", "stall"),
    [
        ("TIMEOUT", "10", "1.875", "2.5"),
        ("RDMA_STALL_TIMEOUT", "8", "6", "8"),
        ("RDMA_RETRY_TIMEOUT", "6", "6", "8"),
    ],
)
def test_each_timeout_of_a_rail_follows_the_other(monkeypatch, variable, text, retry, stall):
    monkeypatch.setenv(f"CROSSDOCK_{variable}", text)
    assert (setting("rdma_retry_timeout")[0], setting("rdma_stall_timeout")[0]) == (retry, stall)
