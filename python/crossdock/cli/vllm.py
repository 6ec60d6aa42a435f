"""`crossdock vllm proxy`, which stands in front of vLLM's prefill and decode servers."""

from typing import Annotated

import typer

from crossdock._runtime.address import join_address
from crossdock.cli.listening import listen_on
from crossdock.cli.options import JsonFlag
from crossdock.cli.output import print_result
from crossdock.connectors.vllm import make_proxy

DEFAULT_PORT = 8000

app = typer.Typer(help="Disaggregate vLLM with CrossdockConnector.", no_args_is_help=True)


@app.command()
def proxy(
    prefill: Annotated[list[str], typer.Option(metavar="URL", help="A prefill server. Repeat it for more.")],
    decode: Annotated[list[str], typer.Option(metavar="URL", help="A decode server. Repeat it for more.")],
    listen: Annotated[
        str, typer.Option(metavar="HOST[:PORT]", help="Where to serve.")
    ] = f"127.0.0.1:{DEFAULT_PORT}",
    as_json: JsonFlag = False,
) -> None:
    """Serve completions, and have each prompt's cache pushed to its decoder during the prefill."""
    server = make_proxy(prefill, decode)
    with listen_on(listen, DEFAULT_PORT) as listener:
        url = f"http://{join_address(*listener.getsockname()[:2])}"
        print_result({"listening": url}, f"Listening on {url}", as_json)
        server.serve(listener)
