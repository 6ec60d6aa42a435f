"""The options that several commands share."""

from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Listen = Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="Serve one run to another host.")]
Connect = Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="Run against a listening host.")]
Transports = Annotated[list[str] | None, typer.Option(help="Allow only this transport. May be repeated.")]
