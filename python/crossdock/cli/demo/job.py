"""What the demo is asked to do, and what it finds."""

from dataclasses import dataclass
from typing import Literal

Side = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Recipe:
    """Gives the same weights in every process. With no name, it is a toy whose tokens are bytes."""

    name: str | None
    random_weights: bool
    device: str


@dataclass(frozen=True)
class Job:
    """What every rank is told. The prompt is no part of it."""

    recipe: Recipe
    most_tokens: int
    tp_sizes: dict[Side, int]
    mode: Literal["push", "pull"]
    transports: list[str] | None


@dataclass(frozen=True)
class Holding:
    """One rank's shard of the request, and the bytes that it sent or received."""

    name: str
    heads: list[int]
    axes: str
    block_tokens: int
    blocks: int
    nbytes: int


@dataclass(frozen=True)
class Outcome:
    text: str
    tokens: list[int]
    expected: list[int]
    prompt_tokens: int
    device: str
    mode: str
    prefill: list[Holding]
    decode: list[Holding]
    transport: str
    path: str
    blocks: int
    nbytes: int
    seconds: float

    @property
    def matches(self) -> bool:
        return self.tokens == self.expected
