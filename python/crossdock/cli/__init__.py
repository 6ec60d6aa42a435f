"""The `crossdock` command. Each subcommand has a module or a folder of its name."""

import logging
from typing import Annotated

import typer

import crossdock
from crossdock.cli import deep_ep, directory, info, nccl, nixl, vllm
from crossdock.cli.bench.command import bench_transfers
from crossdock.cli.bench.ep_command import bench_ep
from crossdock.cli.check.command import check_transports
from crossdock.cli.demo.command import run_demo
from crossdock.cli.output import ERROR_PREFIX, describe_error, error_console

_bench = typer.Typer()
_bench.callback(invoke_without_command=True)(bench_transfers)
_bench.command("ep")(bench_ep)

app = typer.Typer(
    help=crossdock.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("info")(info.show_info)
app.command("check")(check_transports)
app.command("demo")(run_demo)
app.command("directory")(directory.serve_directory)
app.add_typer(_bench, name="bench")
app.add_typer(nccl.app, name="nccl")
app.add_typer(nixl.app, name="nixl")
app.add_typer(deep_ep.app, name="deep-ep")
app.add_typer(vllm.app, name="vllm")


@app.callback(invoke_without_command=True)
def _show_version(
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if version:
        print(f"crossdock {crossdock.__version__}")
        raise typer.Exit


def main() -> None:
    logging.basicConfig(format="%(name)s: %(message)s")
    try:
        app(prog_name="crossdock")
    except Exception as error:
        error_console.print(ERROR_PREFIX + describe_error(error), soft_wrap=True)
        raise SystemExit(1) from None
