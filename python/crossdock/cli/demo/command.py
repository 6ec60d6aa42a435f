from dataclasses import asdict
from enum import Enum
from typing import Annotated

import typer

from crossdock._runtime.extras import needs_extra
from crossdock.cli.bootstrap import Transports
from crossdock.cli.demo.job import Job, Outcome, Recipe
from crossdock.cli.output import JsonFlag, console, errors, in_bytes, print_json, print_table, printable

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
    with errors.status("Importing torch"), needs_extra("the demo", "demo"):
        from crossdock.cli.demo import launch

        device = launch.prepare(device)
    recipe = Recipe(model if model or random_weights else MODEL, random_weights, device)
    job = Job(recipe, tokens, {"prefill": prefill_tp, "decode": decode_tp}, mode.value, transport or None)
    with launch.started(job, prompt) as ranks, errors.status("Loading the model, prefilling and decoding"):
        outcome = launch.outcome_of(job, ranks)

    if as_json:
        print_json(asdict(outcome) | {"matches": outcome.matches})
    else:
        _print(prompt, outcome)
    raise typer.Exit(0 if outcome.matches else 1)


def _print(prompt: str, outcome: Outcome) -> None:
    console.print(f"Prompt:  {printable(prompt)}\nDecoded: {printable(outcome.text)}\n")
    print_table(
        f"The cache of {outcome.prompt_tokens} tokens, on {outcome.device}",
        ["Rank", "KV heads", "Axes", "Shuffled blocks", "Moved"],
        [
            [
                held.name,
                f"{held.heads[0]} to {held.heads[-1]}" if held.heads[1:] else str(held.heads[0]),
                held.axes,
                f"{held.blocks:,} of {held.block_tokens} tokens",
                in_bytes(held.nbytes),
            ]
            for held in (*outcome.prefill, *outcome.decode)
        ],
    )
    console.print(
        f"It was {outcome.mode}ed layer by layer during the forward pass, over {outcome.transport} "
        f"({outcome.path}). Handed over again all at once, its {in_bytes(outcome.nbytes)} took "
        f"{outcome.seconds * 1e3:.2f} ms: {outcome.nbytes / outcome.seconds / 1e9:.2f} GB/s."
    )
    verdict = "equal" if outcome.matches else "DIFFER from"
    console.print(f"The {len(outcome.tokens)} tokens {verdict} those of one process alone.")
