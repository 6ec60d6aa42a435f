"""The options of `crossdock demo`, and its report."""

from dataclasses import asdict
from enum import Enum
from typing import Annotated

import typer

from crossdock._runtime.extras import needs_extra
from crossdock.cli.demo.config import DemoConfig, ModelSpec
from crossdock.cli.demo.results import DemoResult
from crossdock.cli.options import JsonFlag, Transports, transport_names
from crossdock.cli.output import console, error_console, format_bytes, print_json, print_table, printable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "A cross-dock is a warehouse where goods move straight from arriving trucks to departing ones, "
    "without being stored in between. In two sentences, why does that make deliveries faster?"
)


class Mode(Enum):
    PUSH = "push"
    PULL = "pull"


TpSize = Annotated[int, typer.Option(min=1, max=8, help="How many processes share this side's KV heads.")]


def run_demo(
    model: Annotated[
        str | None, typer.Option(help=f"A name or folder for transformers; {MODEL} by default.")
    ] = None,
    prompt: str = PROMPT,
    tokens: Annotated[int, typer.Option(min=2, help="The most to generate.")] = 48,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Download no weights. Without --model, download nothing.")
    ] = False,
    device: Annotated[str | None, typer.Option(help="cpu or cuda:N; a GPU if there is one.")] = None,
    prefill_tp: TpSize = 1,
    decode_tp: TpSize = 1,
    mode: Annotated[
        Mode, typer.Option(help="Whether prefill writes the cache, or decode reads it.")
    ] = Mode.PUSH,
    transport: Transports = None,
    as_json: JsonFlag = False,
) -> None:
    """Prefill a prompt in some processes and decode it in others, from the transferred KV cache."""
    if not prompt:
        raise typer.BadParameter("the prompt is empty")
    with error_console.status("Importing torch"), needs_extra("the demo", "demo"):
        from crossdock.cli.demo import launch

        device = launch.choose_device(device)
    spec = ModelSpec(model if model or random_weights else MODEL, random_weights, device)
    config = DemoConfig(
        spec, tokens, {"prefill": prefill_tp, "decode": decode_tp}, mode.value, transport_names(transport)
    )
    with (
        launch.start_ranks(config, prompt) as ranks,
        error_console.status("Loading the model, prefilling and decoding"),
    ):
        result = launch.collect_result(config, ranks)

    if as_json:
        print_json(asdict(result) | {"matches": result.matches})
    else:
        _print_report(prompt, result)
    raise typer.Exit(0 if result.matches else 1)


def _print_report(prompt: str, result: DemoResult) -> None:
    console.print(f"Prompt:  {printable(prompt)}\nDecoded: {printable(result.text)}\n")
    print_table(
        f"The cache of {result.prompt_tokens} tokens, on {result.device}",
        ["Rank", "KV heads", "Axes", "Shuffled blocks", "Moved"],
        [
            [
                shard.name,
                f"{shard.heads[0]} to {shard.heads[-1]}" if shard.heads[1:] else str(shard.heads[0]),
                shard.axes,
                f"{shard.blocks:,} of {shard.block_tokens} tokens",
                format_bytes(shard.nbytes),
            ]
            for shard in (*result.prefill, *result.decode)
        ],
    )
    console.print(
        f"It was {result.mode}ed layer by layer during the forward pass, over {result.transport} "
        f"({result.path}). Handed over again all at once, its {format_bytes(result.nbytes)} took "
        f"{result.seconds * 1e3:.2f} ms: {result.nbytes / result.seconds / 1e9:.2f} GB/s."
    )
    verdict = "equal" if result.matches else "DIFFER from"
    console.print(f"The {len(result.tokens)} tokens {verdict} those of one process alone.")
