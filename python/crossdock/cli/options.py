"""The options that several commands share."""

from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Listen = Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="Serve one run to another host.")]
Connect = Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="Run against a listening host.")]
Transports = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Allow only this transport. May be repeated.")
]


def transport_names(given: list[str] | None) -> list[str] | None:
    """Reads `--transport`. As in CROSSDOCK_TRANSPORTS, a value may be a list, and case does not matter."""
    return list(dict.fromkeys(" ".join(given or []).lower().replace(",", " ").split())) or None
