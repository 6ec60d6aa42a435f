"""What the demo is asked to do."""

from dataclasses import dataclass
from typing import Literal

Side = Literal["prefill", "decode"]


@dataclass(frozen=True)
class ModelSpec:
    """Every process builds the same weights from this. With no name, the model is a toy that reads bytes."""

    name: str | None
    random_weights: bool
    device: str


@dataclass(frozen=True)
class DemoConfig:
    """What every rank is told. The prompt is left out, because decode ranks must never see it."""

    model: ModelSpec
    max_tokens: int
    tp_sizes: dict[Side, int]
    mode: Literal["push", "pull"]
    transports: list[str] | None
