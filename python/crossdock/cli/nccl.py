"""`crossdock nccl`, which says where the NCCL network plugin is."""

from pathlib import Path

import typer

import crossdock
from crossdock.cli.options import JsonFlag
from crossdock.cli.output import print_result

PLUGIN = Path(crossdock.cmake_prefix(), "libnccl-net-crossdock.so").resolve()
# NCCL ignores a longer value of NCCL_NET_PLUGIN, and splits a value at its commas.
MAX_PATH_BYTES = 254

app = typer.Typer(help="Run a NCCL job's network traffic over crossdock.", no_args_is_help=True)


@app.command()
def path(as_json: JsonFlag = False) -> None:
    """Print the plugin's library, for NCCL_NET_PLUGIN."""
    if not PLUGIN.is_file():
        raise crossdock.Error(f"{PLUGIN} is missing; install crossdock again")
    if len(bytes(PLUGIN)) > MAX_PATH_BYTES or "," in str(PLUGIN):
        raise crossdock.Error(
            f"NCCL takes no path with a comma or over {MAX_PATH_BYTES} bytes; "
            f"add {PLUGIN.parent} to LD_LIBRARY_PATH, and set NCCL_NET_PLUGIN=crossdock"
        )
    print_result({"path": str(PLUGIN)}, str(PLUGIN), as_json)
