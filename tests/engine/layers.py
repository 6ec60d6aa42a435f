"""Checks that the C++ includes point only down the layers, and form no large cycle. `make lint` runs it."""

import graphlib
import re
import sys
from pathlib import Path

# The engine's folders, from the bottom up. Folders that share a row don't include each other.
LAYERS = [
    ["include"],
    ["os"],
    ["compression"],
    ["device"],
    ["memory"],
    ["wire"],
    ["transport"],
    ["stream", "rdma", "control"],
    ["owner", "initiator"],
    ["channel"],
    ["endpoint"],
]
ALLOWED = {
    f"engine/{folder}": {f"engine/{lower}" for row in LAYERS[:height] for lower in row}
    for height, row in enumerate(LAYERS)
    for folder in row
}
# The NIC backend packs what can't go one-sidedly into a stream of its own.
ALLOWED["engine/rdma"] |= {"engine/stream"}
ALLOWED["engine/ep"] = {"engine/include", "engine/os", "engine/device", "engine/wire"}
ALLOWED["engine/device_api"] = ALLOWED["engine/collectives"] = {
    "engine/include",
    "engine/os",
    "engine/device",
}
ALLOWED["bindings/python"] = {"engine/include", "engine/os", "engine/ep", "engine/collectives"}
ALLOWED["bindings/nixl"] = ALLOWED["bindings/nccl_net"] = {"engine/include", "engine/os"}
FOR_BACKENDS = ALLOWED["engine/rdma"] | {"engine/rdma"}
TABLE_OF_BACKENDS = "backends/backends.cc"
# All NICs are placed in the PCIe tree by the same code.
SHARED_AMONG_BACKENDS = "backends/rdma/topology.h"

# A module is a header and its source. A link and the connections that it runs may name each other.
LARGEST_CYCLE = 3


def read_includes(root):
    """Maps each C++ file to the project's files that it includes."""
    includes = {}
    for top in ("engine", "backends", "bindings"):
        for path in sorted((root / top).rglob("*")):
            if path.suffix in (".h", ".cc", ".cu"):
                names = re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE)
                found = [file for name in names if (file := resolve(name, path.parent, root))]
                includes[path.relative_to(root).as_posix()] = found
    return includes


def resolve(name, beside, root):
    for folder in (beside, root, root / "engine/include"):
        if (folder / name).is_file():
            return (folder / name).resolve().relative_to(root.resolve()).as_posix()
    return None


def folder_of(file):
    return "/".join(file.split("/")[:2])


def wrong_edges(includes):
    for file, included in includes.items():
        folder = folder_of(file)
        allowed = FOR_BACKENDS if file.startswith("backends/") else ALLOWED.get(folder)
        if allowed is None:
            yield f"{file}: {folder} is in no layer; add it to {Path(__file__).name}"
            continue
        for other in included:
            in_table = file == TABLE_OF_BACKENDS and other.startswith("backends/")
            shared = file.startswith("backends/") and other == SHARED_AMONG_BACKENDS
            if folder_of(other) not in allowed | {folder} and not in_table and not shared:
                yield f"{file} includes {other}, which {folder} may not see"


def large_cycles(includes):
    """Merges the modules of each cycle into one group, until no cycle is left."""
    module = {file: frozenset([file.rpartition(".")[0]]) for file in includes}
    while True:
        graph = {group: set() for group in module.values()}
        for file, included in includes.items():
            graph[module[file]] |= {module[other] for other in included if other in module} - {module[file]}
        try:
            graphlib.TopologicalSorter(graph).prepare()
            break
        except graphlib.CycleError as error:
            merged = frozenset().union(*error.args[1])
            module = {file: merged if group <= merged else group for file, group in module.items()}
    for group in graph:
        if len(group) > LARGEST_CYCLE:
            yield f"these modules include each other: {', '.join(sorted(group))}"


def faults(root):
    includes = read_includes(root)
    return [*wrong_edges(includes), *large_cycles(includes)]


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).parents[2])) or None)
