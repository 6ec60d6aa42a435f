"""What an engine's scheduler and its ranks tell each other. vLLM carries these with each step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from crossdock.connectors.vllm._params import Prefiller, StartNames


class Place(NamedTuple):
    """The tokens from `start` up to `stop` of a request, in one cache group. A state has only its slot."""

    table: list[int]
    start: int = 0
    stop: int = 0


# By the number of the cache group.
Places = dict[int, Place]


class Offer(NamedTuple):
    """Offer a chunk, whose last tokens this step computes."""

    serial: int
    name: str
    places: Places
    last: bool
    push: bool


class Announce(NamedTuple):
    """Tell the decoder that the prefill of a pushed request has begun."""

    starts: StartNames


class Withdraw(NamedTuple):
    name: str


class Connect(NamedTuple):
    prefiller: Prefiller
    manifests: list[bytes]


class Forget(NamedTuple):
    prefiller: Prefiller


class Expect(NamedTuple):
    """Keep the offer of a queued request alive. With `starts`, report when its prefill has begun."""

    prefiller: Prefiller
    name: str
    starts: StartNames | None


class Load(NamedTuple):
    request: str
    prefiller: Prefiller
    name: str
    places: Places


class Refuse(NamedTuple):
    """Report a load as failed. That is the only way in which a connector can fail a request."""

    request: str


class Cancel(NamedTuple):
    """Abort a load, or decline an offer that will not be loaded."""

    prefiller: Prefiller
    name: str


Command = Announce | Withdraw | Connect | Forget | Expect | Load | Refuse | Cancel


@dataclass
class Step:
    """The scheduler's message. A rank executes the commands in order, and then makes the offers."""

    commands: list[Command] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)
    awaits_push: bool = False  # The step computes nothing, and all loads of this server are pushed ones.


@dataclass
class Report:
    """The ranks' message. An item is listed once by each rank, though not always in the same step."""

    ended_offers: list[int] = field(default_factory=list)
    started_prefills: list[str] = field(default_factory=list)

    def joined(self, other: "Report") -> "Report":
        return Report(self.ended_offers + other.ended_offers, self.started_prefills + other.started_prefills)
