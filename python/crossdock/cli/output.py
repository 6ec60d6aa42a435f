"""Prints the commands' tables, JSON and errors."""

import json
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

import crossdock
from crossdock._runtime.text import escaped

ERROR_PREFIX = "crossdock: "

# Markup is off, so that a peer's name or a prompt that contains "[red]" is printed as it is.
console = Console(markup=False, highlight=False, emoji=False)
error_console = Console(markup=False, highlight=False, emoji=False, stderr=True)


def print_json(report: Any) -> None:
    print(json.dumps(report), flush=True)


def print_result(report: Any, text: str, as_json: bool) -> None:
    """Prints a short result. Its lines are never wrapped, so that a path or an address can be copied."""
    print(json.dumps(report) if as_json else text, flush=True)


def print_table(title: str, columns: list[str], rows: list[list[str]]) -> None:
    """Cells wrap between words only, so a table with long names may be wider than the terminal."""
    frame = 3 * len(columns) + 1  # Each column has two spaces of padding and a border.
    widths = _column_widths(list(zip(columns, *rows, strict=True)), console.width - frame)
    table = Table(
        title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, width=sum(widths) + frame
    )
    for column, width in zip(columns, widths, strict=True):
        table.add_column(column, width=width)
    for row in rows:
        table.add_row(*row)
    console.print(table, crop=False)


def _column_widths(columns: list[tuple[str, ...]], room: int) -> list[int]:
    """Makes each column as wide as its longest word, and then widens the narrowest columns that wrap."""
    texts = ["\n".join(cells) for cells in columns]
    widths = [max(map(cell_len, text.split()), default=1) for text in texts]
    wanted = [max(map(cell_len, text.split("\n"))) for text in texts]
    for _ in range(room - sum(widths)):
        if wrapping := [index for index, width in enumerate(widths) if width < wanted[index]]:
            widths[min(wrapping, key=widths.__getitem__)] += 1
    return widths


def describe_error(error: Exception) -> str:
    """Returns one line. The error's class is named only if its message was not written for users."""
    message = escaped(" ".join(str(error).split()))
    if isinstance(error, MemoryError):
        return f"out of memory: {message}" if message else "out of memory"
    explained = isinstance(error, crossdock.Error | ValueError | OSError | ModuleNotFoundError)
    return message if explained and message else f"{type(error).__name__}: {message}"


def format_bytes(count: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{count / (1 << shift):.4g} {unit}"
    return f"{count} B"


def printable(text: str) -> str:
    """Keeps a model's or a peer's control characters from reaching the terminal."""
    return "\n".join(map(escaped, text.split("\n")))
