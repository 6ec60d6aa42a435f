"""Which ranks of another instance a worker deals with, and whether it has all of them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

from crossdock.kv._errors import Mismatch
from crossdock.kv._layout import Layout, intersect, require_match
from crossdock.kv._plan import claimants_of, make_plan
from crossdock.kv._session import PeerPlan, RemoteWorker

Layouts = Mapping[str, Layout]


def plan_peer(ours: Layouts, remote: RemoteWorker, sending: bool) -> PeerPlan:
    plans = {}
    for name, here, there in _common_parts(ours, remote):
        if plan := make_plan(here, there) if sending else make_plan(there, here):
            plans[name] = plan
    return PeerPlan(remote, plans)


def parts_to_claim(ours: Layouts, remote: RemoteWorker) -> set[str]:
    """The parts for which an offer of the remote worker waits until this worker has claimed it."""
    return {
        name for name, here, there in _common_parts(ours, remote) if here.rank in claimants_of(there, here)
    }


class Claimant(NamedTuple):
    """A remote worker as the receiver of this worker's open offers."""

    peer: PeerPlan
    # By the name of the part: how much of an offer this claimant accounts for. All of them add up to 1.
    shares: dict[str, Fraction]

    @staticmethod
    def of(ours: Layouts, remote: RemoteWorker) -> "Claimant":
        """Raises Mismatch if the caches can't match."""
        shares = {}
        for name, here, there in _common_parts(ours, remote):
            require_match(here, there, name, remote.name)
            if there.rank in (ranks := claimants_of(here, there)):
                layers = intersect(here.layers, there.layers)
                shares[name] = Fraction(len(layers), len(here.layers) * len(ranks))
        if not shares:
            raise Mismatch(f"{remote.name!r} takes nothing from this rank")
        return Claimant(plan_peer(ours, remote, sending=True), shares)

    def competes_with(self, other: "Claimant") -> bool:
        """Whether the two can't be different ranks of one instance."""
        for name in self.shares.keys() & other.shares.keys():
            one, two = self.peer.remote.layouts[name], other.peer.remote.layouts[name]
            if intersect(one.layers, two.layers) and (one.grid != two.grid or one.rank == two.rank):
                return True
        return False


def require_all_ranks(part: str, here: Layout, remotes: list[RemoteWorker]) -> None:
    """Raises Mismatch unless each layer here is held there by each rank of one group of ranks, once."""
    theirs = [(remote.name, remote.layouts[part]) for remote in remotes if part in remote.layouts]
    for name, layout in theirs:
        require_match(here, layout, part, name)
    layouts_by_layer: dict[int, list[Layout]] = {layer: [] for layer in here.layers}
    for _, layout in theirs:
        for layer in intersect(here.layers, layout.layers):
            layouts_by_layer[layer].append(layout)
    for layer, layouts in layouts_by_layer.items():
        grids, ranks = {layout.grid for layout in layouts}, Counter(layout.rank for layout in layouts)
        if len(grids) != 1 or not len(ranks) == len(layouts) == layouts[0].tp_size * layouts[0].tokens.size:
            found = ", ".join(sorted(map(_describe_rank, layouts))) or "none"
            raise Mismatch(
                f"give the manifest of each rank of one instance, once: for layer {layer} of part {part!r}, "
                f"these have the tp_ranks {found}"
            )


def _describe_rank(layout: Layout) -> str:
    rank, size, interleave = layout.tokens
    tokens = f" (cp_rank {rank} of {size}, cp_interleave {interleave})" if size > 1 else ""
    return f"{layout.tp_rank} of {layout.tp_size}{tokens}"


def _common_parts(ours: Layouts, remote: RemoteWorker) -> Iterable[tuple[str, Layout, Layout]]:
    return ((name, here, remote.layouts[name]) for name, here in ours.items() if name in remote.layouts)
