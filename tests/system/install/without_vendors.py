"""Hides the libraries of CUDA, NCCL, RDMA, libfabric and UCX, and runs a command in a mount namespace.

Usage: without_vendors.py SCRATCH COMMAND...
"""

import os
import re
import subprocess
import sys
from pathlib import Path

VENDORS = re.compile(r"lib(cuda|nvidia|nccl|fabric|ibverbs|rdmacm|mlx5|efa|uc[mpst])")


def folders_with_vendors():
    known = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    libraries = map(Path, re.findall(r"=> (.*)", known))
    return {library.parent.resolve() for library in libraries if VENDORS.match(library.name)}


def hide(folder, scratch):
    """Mounts over the folder a copy made of links, which leaves the vendors' libraries out."""
    original, cover = scratch / "original", scratch / "cover"
    original.mkdir(parents=True)
    cover.mkdir()
    for entry in folder.iterdir():
        if not VENDORS.match(entry.name):
            target = entry.readlink() if entry.is_symlink() else original / entry.name
            (cover / entry.name).symlink_to(target)
    subprocess.run(["mount", "--rbind", folder, original], check=True)
    subprocess.run(["mount", "--bind", cover, folder], check=True)


if __name__ == "__main__":
    for index, found in enumerate(sorted(folders_with_vendors(), reverse=True)):
        hide(found, Path(sys.argv[1], str(index)))
    os.execv(sys.argv[2], sys.argv[2:])
