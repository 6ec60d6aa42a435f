"""What the commands share for printing. Markup is off, so names and prompts stay text."""

import json
from typing import Annotated, Any

import typer
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

import crossdock
from crossdock._runtime.text import escaped

ERROR_PREFIX = "crossdock: "

console = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


def print_json(report: Any) -> None:
    print(json.dumps(report), flush=True)


def print_table(title: str, columns: list[str], rows: list[list[str]]) -> None:
    """Cells wrap between words only, so a table with long names may be wider than the terminal."""
    frame = 3 * len(columns) + 1  # each column's padding, and the lines beside the columns
    widths = _widths(list(zip(columns, *rows, strict=True)), console.width - frame)
    table = Table(
        title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, width=sum(widths) + frame
    )
    for column, width in zip(columns, widths, strict=True):
        table.add_column(column, width=width)
    for row in rows:
        table.add_row(*row)
    console.print(table, crop=False)


def _widths(columns: list[tuple[str, ...]], room: int) -> list[int]:
    """Each column gets its longest word. The room that is left goes to the narrowest that would wrap."""
    texts = ["\n".join(cells) for cells in columns]
    widths = [max(map(cell_len, text.split()), default=1) for text in texts]
    wanted = [max(map(cell_len, text.split("\n"))) for text in texts]
    for _ in range(room - sum(widths)):
        if wrapping := [index for index, width in enumerate(widths) if width < wanted[index]]:
            widths[min(wrapping, key=widths.__getitem__)] += 1
    return widths


def one_line(error: Exception) -> str:
    words = escaped(" ".join(str(error).split()))
    if isinstance(error, MemoryError):
        return f"out of memory: {words}" if words else "out of memory"
    explained = isinstance(error, crossdock.Error | ValueError | OSError | ModuleNotFoundError)
    return words if explained and words else f"{type(error).__name__}: {words}"


def in_bytes(count: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{count / (1 << shift):.4g} {unit}"
    return f"{count} B"


def printable(text: str) -> str:
    """Keeps a model's or a peer's control characters from reaching the terminal."""
    return "\n".join(map(escaped, text.split("\n")))
