"""`crossdock vllm proxy`, which stands in front of vLLM's prefill and decode servers."""

import socket
from typing import Annotated

import typer

from crossdock._runtime.address import split_address
from crossdock.cli.options import JsonFlag
from crossdock.cli.output import console, print_json
from crossdock.connectors.vllm import serve_proxy

DEFAULT_PORT = 8000

app = typer.Typer(help="Disaggregate vLLM with CrossdockConnector.", no_args_is_help=True)


@app.command()
def proxy(
    prefill: Annotated[list[str], typer.Option(metavar="URL", help="A prefill server. Repeat it for more.")],
    decode: Annotated[list[str], typer.Option(metavar="URL", help="A decode server. Repeat it for more.")],
    listen: Annotated[str, typer.Option(metavar="HOST[:PORT]", help="Where to serve.")] = "127.0.0.1",
    as_json: JsonFlag = False,
) -> None:
    """Serve completions, and have each prompt's cache pushed to its decoder during the prefill."""
    host, port = split_address(listen, DEFAULT_PORT)
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server((host, port), family=family) as listener:
        url = f"http://{shown}:{listener.getsockname()[1]}"
        if as_json:
            print_json({"listening": url})
        else:
            console.print(f"Listening on {url}", markup=False)
        serve_proxy(listener, prefill, decode)
