"""What the demo reports. The fields are the keys of its JSON."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ShardInfo:
    """One rank's shard of the KV cache, and the bytes that the rank sent or received."""

    name: str
    heads: list[int]
    axes: str
    block_tokens: int
    blocks: int
    nbytes: int


@dataclass(frozen=True)
class DemoResult:
    text: str
    tokens: list[int]
    expected: list[int]
    prompt_tokens: int
    device: str
    mode: str
    prefill: list[ShardInfo]
    decode: list[ShardInfo]
    transport: str
    path: str
    blocks: int
    nbytes: int
    seconds: float

    @property
    def matches(self) -> bool:
        return self.tokens == self.expected
