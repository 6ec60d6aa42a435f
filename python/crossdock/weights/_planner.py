"""Chooses the owners that a sink reads from, and keeps the plan for as long as their contents stay."""

import random

from crossdock.weights._inventory import Inventory
from crossdock.weights._matching import Matcher
from crossdock.weights._owners import Owner
from crossdock.weights._plan import Pieces, Uncovered, Wanted, make_buckets, make_plan


class Planner:
    """Plans a sink's fetches, one at a time. It keeps the last plan for all of the sink's shards."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.matcher = Matcher(inventory)
        self.contents = inventory.contents(with_tied=False)
        self.everything, self.bucket_ends = make_buckets(inventory)
        # Sinks start their turns at different replicas. The caller may have seeded the global generator.
        self._turn = random.SystemRandom().getrandbits(30)
        self._last: tuple[object, Pieces] | None = None

    def plan(self, owners: list[Owner], wanted: Wanted) -> tuple[list[Owner], Pieces]:
        """Returns the owners by which the pieces number theirs. Raises Uncovered if there is a gap."""
        if not owners:
            raise Uncovered(f"no offer has {self.inventory.slots[wanted.slot[0]].name!r}")
        # A relay with this sink's own shards has everything, so worse owners need not be looked at.
        if any(owner.has_same_shards for owner in owners):
            best = max(owner.priority for owner in owners)
            owners = [owner for owner in owners if owner.priority == best]
        ranks = {priority: rank for rank, priority in enumerate(sorted({each.priority for each in owners}))}
        priorities = [ranks[owner.priority] for owner in owners]
        key = [owner.offer.contents for owner in owners], priorities
        if wanted is self.everything and (last := self._last) and last[0] == key:
            return owners, last[1]
        pieces = make_plan(self.inventory, wanted, [each.table for each in owners], priorities, self._turn)
        if wanted is self.everything:
            self._last = key, pieces
        return owners, pieces
