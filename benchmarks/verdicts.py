"""Whether a target was met, and how every benchmark reports that."""

from dataclasses import dataclass

from rich.console import Console
from rich.table import Table


@dataclass(frozen=True)
class Verdict:
    target: str
    goal: str
    measured: str
    met: bool


def verdicts_table(verdicts: list[Verdict]) -> Table:
    table = Table("Target", "Goal", "Measured", "")
    for verdict in verdicts:
        table.add_row(verdict.target, verdict.goal, verdict.measured, "met" if verdict.met else "[red]MISSED")
    return table


def conclude(verdicts: list[Verdict]) -> int:
    """Prints the verdicts, and returns the exit status."""
    Console(width=140).print(verdicts_table(verdicts))
    return 0 if all(verdict.met for verdict in verdicts) else 1
