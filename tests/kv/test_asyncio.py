"""However a task abandons a hand-off, the blocks are safe before the task ends, and other tasks run on."""

import asyncio
import contextlib

import pytest
from crossdock import kv
from harness.routes import MAPPED, on_route
from harness.waiting import MAX_WAIT, eventually

from kv.conftest import large_receives
from kv.rank import connect, outcome

BLOCKS = kv.Blocks([3, 9, 4])


async def time_out_at_once(handoff):
    await asyncio.wait_for(handoff, 0)


async def cancel(future, turns=0):
    for _ in range(turns):
        await asyncio.sleep(0)
    future.cancel()
    await future


async def leave(handoff):
    async with handoff:
        raise asyncio.CancelledError


@pytest.mark.parametrize(
    "abandon",
    [
        time_out_at_once,
        lambda handoff: cancel(asyncio.create_task(handoff)),
        lambda handoff: cancel(asyncio.create_task(handoff), turns=1),
        lambda handoff: cancel(asyncio.gather(handoff)),
        lambda handoff: cancel(asyncio.gather(handoff), turns=1),
        leave,
    ],
)
def test_a_hand_off_that_is_abandoned_has_ended_and_takes_no_later_send(local_rank, abandon):
    sender, receiver = local_rank(), local_rank()
    connect([sender], [receiver])
    sender.fill("r", BLOCKS)

    async def main():
        received = receiver.other.receive("r", BLOCKS)
        with pytest.raises((asyncio.TimeoutError, asyncio.CancelledError)):
            await abandon(received)
        assert isinstance(received.error, kv.Aborted)

    asyncio.run(main())
    assert isinstance(outcome(sender.other.send("r", BLOCKS)), kv.Aborted)
    assert receiver.matches()


def test_several_tasks_may_drive_one_hand_off(local_rank):
    sender, receiver = local_rank(), local_rank()
    connect([sender], [receiver])

    async def main():
        received = receiver.other.receive("r", BLOCKS)
        tasks = [asyncio.create_task(received) for _ in range(2)]
        await asyncio.sleep(0)
        await asyncio.wait_for(asyncio.gather(*tasks, sender.other.send("r", BLOCKS)), MAX_WAIT)
        await asyncio.wait_for(received, MAX_WAIT)
        return received.nbytes

    assert asyncio.run(main()) > 0


def cancel_beside_a_healthy_one(receiver, received):
    """Returns how often another task ran during the cancellation, or None if no copy was under way."""

    async def main():
        healthy = receiver.other.receive("never sent", BLOCKS)
        cancelling, turns = asyncio.ensure_future(cancel(asyncio.gather(healthy, received), turns=1)), 0
        while not cancelling.done():
            await asyncio.sleep(0.005)
            turns += 1
        assert healthy.done()
        with contextlib.suppress(asyncio.CancelledError):
            assert isinstance(cancelling.exception(), kv.BlocksInUse | None)
        assert received.done() or not cancelling.cancelled()
        return None if received.done() else turns

    return asyncio.run(main())


@on_route(MAPPED)
def test_cancelling_beside_a_frozen_sender_lets_other_tasks_run(process_pair):
    for sender, receiver, received in large_receives(process_pair, timeout=1.0):
        with sender.process.frozen():
            turns = receiver.process.run(cancel_beside_a_healthy_one, receiver, received)
        if turns is not None:
            assert turns > 5
            assert eventually(received.done)
            return
