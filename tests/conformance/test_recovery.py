"""An endpoint recovers from a temporary lack of memory or descriptors, and from many revoked tickets."""

import contextlib
import os
import resource

import crossdock
import pytest
from harness.cluster import connect_peers, grant, succeeds
from harness.memory import MIB, RandomBytes
from harness.routes import MAPPED, TCP, on_route
from harness.waiting import eventually


def leave_address_space(nbytes):
    """Leaves the process only `nbytes` more to map, until the returned object is closed."""
    with open("/proc/self/statm") as pages:
        used = int(pages.read().split()[0]) * resource.getpagesize()
    undo, before = contextlib.ExitStack(), resource.getrlimit(resource.RLIMIT_AS)
    undo.callback(resource.setrlimit, resource.RLIMIT_AS, before)
    resource.setrlimit(resource.RLIMIT_AS, (used + nbytes, before[1]))
    return undo


def leave_descriptors(count):
    """Leaves the process only `count` free descriptors, until the returned object is closed."""
    undo, before = contextlib.ExitStack(), resource.getrlimit(resource.RLIMIT_NOFILE)
    undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, before)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 16, before[1]))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for descriptor in taken[:count]:
        os.close(descriptor)
    for descriptor in taken[count:]:
        undo.callback(os.close, descriptor)
    return undo


@on_route(MAPPED)
@pytest.mark.parametrize(
    ("shortage", "amount", "words"),
    [
        (leave_address_space, 8 * MIB, "cannot map"),
        (leave_descriptors, 1, "ulimit -n"),
        (leave_descriptors, 2, "ulimit -n"),
    ],
)
def test_an_owners_shortage_at_the_first_connection_is_named_and_is_not_permanent(
    cluster, shortage, amount, words
):
    holder, owner = cluster.holder(), cluster.owner()
    local, owned = holder.buffer(MIB, RandomBytes(1)), owner.buffer(MIB)
    ticket = owner.export(owned.span)
    undo = owner.run(shortage, amount)
    try:
        remote = holder.open(ticket)
        with pytest.raises(crossdock.Error, match=words):
            holder.write(local.span, remote).wait()
    finally:
        undo.close()
    assert any(words in warning for warning in owner.warnings())
    assert eventually(lambda: succeeds(holder.write(local.span, remote)))
    assert not owned.differs_from(RandomBytes(1))


@on_route(MAPPED)
def test_a_route_that_failed_for_a_moment_is_tried_again(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    pair = grant(holder, owner, 256 * MIB)
    connect_peers(holder, owner)

    def path():
        transfer = holder.write(pair.local.span[:8], pair.remote[:8])
        transfer.wait()
        return transfer.path

    undo = holder.run(leave_address_space, 200 * MIB)
    try:
        assert path() == "stream"
    finally:
        undo.close()
    assert eventually(lambda: path() == "mapped")


def export_many_and_revoke_all_but_one(endpoint, span, count):
    tickets = [endpoint.export(span) for _ in range(count)]
    for ticket in tickets[: count // 2] + tickets[count // 2 + 1 :]:
        endpoint.revoke(ticket)
    return tickets


def open_all(endpoint, tickets):
    return [endpoint.open(ticket) for ticket in tickets]


@on_route(TCP)
def test_a_valid_ticket_among_thousands_of_revoked_ones_works(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    local, owned = holder.buffer(8, 7), owner.buffer(8)
    tickets = owner.run(export_many_and_revoke_all_but_one, owner, owned.span, 5000)
    with owner.process.frozen():
        remotes = holder.run(open_all, holder, tickets)
    holder.write(local.span, remotes[2500]).wait()
    assert not owned.differs_from(7)
    with pytest.raises(crossdock.AccessDenied):
        holder.write(local.span, remotes[2499]).wait()
