from dataclasses import asdict
from importlib.util import find_spec
from typing import Annotated

import typer

import crossdock
from crossdock.cli.meeting import Transports
from crossdock.cli.output import JsonFlag, console, errors, in_bytes, print_json, printable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "A cross-dock is a warehouse where goods move straight from arriving trucks to departing ones, "
    "without being stored in between. In two sentences, why does that make deliveries faster?"
)


def demo(
    model: Annotated[
        str | None, typer.Option(help=f"A name or folder for transformers; {MODEL} by default.")
    ] = None,
    prompt: str = PROMPT,
    tokens: Annotated[int, typer.Option(min=2, help="The most to generate.")] = 48,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Download no weights. Without --model, download nothing.")
    ] = False,
    device: Annotated[str | None, typer.Option(help="cpu or cuda:N; a GPU if there is one.")] = None,
    transport: Transports = None,
    as_json: JsonFlag = False,
) -> None:
    """Prefill a prompt in one process and decode it in another, from the transferred KV cache."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise crossdock.Error("the demo needs torch and transformers: pip install 'crossdock[demo]'")
    if not prompt:
        raise typer.BadParameter("the prompt is empty")
    with errors.status("Loading the model, prefilling and decoding"):
        from crossdock._demo.model import Recipe, default_device
        from crossdock._demo.roles import run

        name = model if model or random_weights else MODEL
        outcome = run(
            Recipe(name, random_weights, device or default_device()), prompt, tokens, transport or None
        )

    if as_json:
        print_json(asdict(outcome) | {"matches": outcome.matches})
    else:
        console.print(f"Prompt:  {printable(prompt)}\nDecoded: {printable(outcome.text)}\n")
        console.print(
            f"The cache of {outcome.prompt_tokens} tokens crossed on {outcome.device} "
            f"as {outcome.blocks:,} shuffled blocks: {in_bytes(outcome.nbytes)} "
            f"over {outcome.transport} ({outcome.path}) in {outcome.seconds * 1e3:.2f} ms, "
            f"{outcome.nbytes / outcome.seconds / 1e9:.2f} GB/s."
        )
        verdict = "equal" if outcome.matches else "DIFFER from"
        console.print(f"The {len(outcome.tokens)} tokens {verdict} those of one process alone.")
    raise typer.Exit(0 if outcome.matches else 1)
