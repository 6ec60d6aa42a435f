"""The check of the C++ layers notices each kind of fault."""

import pytest

from engine import layers


def faults_in(root, files):
    for name in {*files, *(other for included in files.values() for other in included)}:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("".join(f'#include "{other}"\n' for other in files.get(name, [])))
    return layers.faults(root)


@pytest.mark.parametrize(
    ("file", "included"),
    [
        ("engine/os/a.h", "engine/device/b.h"),
        ("engine/stream/a.cc", "engine/control/b.h"),
        ("engine/owner/a.h", "engine/initiator/b.h"),
        ("engine/include/crossdock/a.h", "engine/os/b.h"),
        ("engine/ep/cuda/a.cu", "engine/transport/b.h"),
        ("engine/endpoint/a.cc", "backends/tcp/b.h"),
        ("backends/tcp/a.cc", "engine/control/b.h"),
        ("backends/nccl/a.cc", "backends/tcp/b.h"),
        ("bindings/python/a.cc", "engine/memory/b.h"),
    ],
)
def test_an_include_that_does_not_point_down_is_named(tmp_path, file, included):
    (fault,) = faults_in(tmp_path, {file: [included]})
    assert fault.startswith(f"{file} includes {included}")


def test_a_relative_include_is_followed(tmp_path):
    faults_in(tmp_path, {"engine/os/a.h": [], "engine/wire/b.h": []})
    (tmp_path / "engine/os/a.h").write_text('#include "../wire/b.h"\n')
    assert layers.faults(tmp_path) == ["engine/os/a.h includes engine/wire/b.h, which engine/os may not see"]


def test_a_new_folder_must_be_given_a_layer(tmp_path):
    (fault,) = faults_in(tmp_path, {"engine/core/a.h": []})
    assert "in no layer" in fault


@pytest.mark.parametrize("size", [layers.LARGEST_CYCLE, layers.LARGEST_CYCLE + 1])
def test_only_a_small_cycle_of_modules_is_allowed(tmp_path, size):
    ring = {
        f"engine/owner/m{n}.cc": [f"engine/owner/m{(n + 1) % size}.h", "engine/os/a.h"] for n in range(size)
    }
    assert len(faults_in(tmp_path, ring)) == (size > layers.LARGEST_CYCLE)
