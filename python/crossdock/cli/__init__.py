"""The `crossdock` command."""

import logging

import typer

import crossdock
from crossdock.cli import deep_ep, nixl
from crossdock.cli.bench import bench
from crossdock.cli.bench_ep import ep
from crossdock.cli.check import check
from crossdock.cli.demo import demo
from crossdock.cli.directory import directory
from crossdock.cli.info import info
from crossdock.cli.output import ERROR_PREFIX, errors, one_line

app = typer.Typer(
    help=crossdock.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for command in (info, check, demo, directory):
    app.command()(command)

benchmarks = typer.Typer()
benchmarks.callback(invoke_without_command=True)(bench)
benchmarks.command()(ep)
app.add_typer(benchmarks, name="bench")
app.add_typer(nixl.app, name="nixl")
app.add_typer(deep_ep.app, name="deep-ep")


def main() -> None:
    logging.basicConfig(format="%(name)s: %(message)s")
    try:
        app(prog_name="crossdock")
    except Exception as error:
        errors.print(ERROR_PREFIX + one_line(error), soft_wrap=True)
        raise SystemExit(1) from None
