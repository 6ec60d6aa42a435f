"""Parts commit together, and blocks are free exactly when a hand-off says so."""

import asyncio
import random
from dataclasses import replace

import crossdock
import pytest
from crossdock import kv
from harness.routes import CROSS_MEMORY, MAPPED, TCP, on_route, on_routes
from harness.waiting import MAX_WAIT, eventually, pause_briefly

from kv.conftest import (
    ALL_PARTS,
    BLOCKS,
    SPECULATIVE,
    blocks_in_use,
    device_of,
    in_both_modes,
    is_caught_in_mid_copy,
    large_receives,
    on_some_routes,
)
from kv.rank import Rank, Shape, connect, outcome, remote_outcome


@in_both_modes
def test_speculative_parts_commit_together_across_pipeline_stages(local_rank, mode):
    """The draft and the hidden state are only on the last stage, and a Mamba state goes rank to rank."""
    mamba = Shape(axes="block dim", widths=(6, 40), kv_heads=2, block_tokens=1, opaque=True)
    parts, places = SPECULATIVE | {"mamba": mamba}, ALL_PARTS | {"mamba": kv.Blocks([2, 8])}

    def stage(layers, names):
        cut = {
            name: replace(parts[name], layers=layers) if name in ("target", "mamba") else parts[name]
            for name in names
        }
        return [
            local_rank({name: shape.sharded(2)[rank] for name, shape in cut.items()}) for rank in range(2)
        ]

    senders = stage(range(2), ["target", "mamba"]) + stage(range(2, 3), parts)
    receivers = stage(range(3), parts)
    connect(senders, receivers)
    received = [rank.other.receive("r", places) for rank in receivers]
    sent = []
    for rank in senders:
        own = {name: places[name] for name in rank.pools}
        rank.fill("r", own)
        sent.append(rank.other.send("r", own, mode=mode, stream=True, checksum=["target"]))
        sent[-1].ready(part="target")
        sent[-1].ready(part="mamba")
    pause_briefly()
    assert not any(handoff.done() for handoff in sent + received)
    for handoff in sent:
        handoff.ready()
    for handoff in sent + received:
        handoff.wait(MAX_WAIT)
    for rank in receivers:
        rank.expect("r", places)
        assert rank.matches()


@in_both_modes
@pytest.mark.parametrize("missing", ALL_PARTS)
def test_neither_side_succeeds_if_a_part_is_never_ready(local_pair, mode, missing):
    sender, receiver = local_pair(SPECULATIVE)
    received = receiver.other.receive("r", ALL_PARTS)
    sent = sender.other.send("r", ALL_PARTS, mode=mode, stream=True, lease=0.2)
    for part in ALL_PARTS.keys() - {missing}:
        sent.ready(part=part)
    for handoff in (sent, received):
        with pytest.raises(kv.Expired, match=f"layer 0 of part '{missing}' to be ready"):
            handoff.wait()
    assert sender.tickets() == receiver.tickets() == 0


@in_both_modes
@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (
            {"target": BLOCKS},
            ALL_PARTS,
            r"expects the parts \['draft', 'hidden', 'target'\].*sends \['target'\]",
        ),
        (ALL_PARTS, {"draft": BLOCKS}, r"expects the parts \['draft'\]"),
        ({"target": BLOCKS}, {"target": replace(BLOCKS, tokens=11)}, "0 up to 11.*has 0 up to 10"),
        ({"target": replace(BLOCKS, start=4)}, {"target": BLOCKS}, "0 up to 10.*has 4 up to 10"),
    ],
)
def test_sides_that_name_other_parts_or_tokens_both_fail(local_pair, mode, theirs, ours, message):
    sender, receiver = local_pair(SPECULATIVE)
    sender.fill("r", theirs)
    # A sender with too few tokens may send more later, unless it says otherwise.
    last = True if "11" in message else None
    for handoff in (sender.other.send("r", theirs, mode=mode, last=last), receiver.other.receive("r", ours)):
        with pytest.raises(kv.Mismatch, match=message):
            handoff.wait()
    assert receiver.matches()


@on_some_routes
@in_both_modes
def test_the_source_can_be_overwritten_as_soon_as_it_is_free(process_pair, mode):
    sender, receiver = process_pair(Shape(widths=(128,), block_tokens=16, blocks=64))
    blocks = kv.Blocks(range(64))
    for request in "abc":
        sender.fill(request, blocks)
        received = receiver.other.receive(request, blocks)
        sender.other.send(request, blocks, mode=mode).wait()
        sender.fill("the next request", blocks)
        received.wait()
        receiver.expect(request, blocks)
        assert receiver.matches()


@on_some_routes
def test_a_pull_after_the_lease_has_expired_fails(process_pair):
    sender, receiver = process_pair()
    sender.fill("r", BLOCKS)
    assert isinstance(remote_outcome(sender.other.send("r", BLOCKS, mode="pull", lease=0.05)), kv.Expired)
    sender.fill("the next request", BLOCKS)
    assert isinstance(remote_outcome(receiver.other.receive("r", BLOCKS)), kv.Expired)
    assert receiver.matches()


@on_some_routes
def test_a_pull_during_which_the_lease_expires_fails(process_pair):
    sender, receiver = process_pair()
    sender.fill("r", BLOCKS)
    received = receiver.other.receive("r", BLOCKS)
    sent = sender.other.send("r", BLOCKS, mode="pull", stream=True, lease=1.0)
    sent.ready(0)
    assert eventually(receiver.has_moved_data)
    # The receiver is granted the other layers, and reads them only after they have been overwritten.
    with receiver.process.frozen():
        sent.ready()
        assert eventually(lambda: sender.tickets() == 2)
        assert isinstance(remote_outcome(sent), kv.Expired)
        sender.fill("the next request", BLOCKS)
    assert isinstance(remote_outcome(received), kv.Expired | crossdock.AccessDenied)
    receiver.fill("r", BLOCKS, layers=[0])
    assert receiver.matches()


@pytest.mark.parametrize("renewer", ["sender", "receiver"])
def test_renewing_the_oldest_lease_hides_no_other_expiry(local_pair, renewer):
    sender, receiver = local_pair()
    oldest, *others = [
        sender.other.send(f"r{index}", kv.Blocks([index]), mode="pull", lease=0.5) for index in range(5)
    ]

    def renew_and_look():
        oldest.renew(MAX_WAIT) if renewer == "sender" else receiver.other.renew("r0", MAX_WAIT)
        return all(handoff.done() for handoff in others)

    assert eventually(renew_and_look)
    assert all(isinstance(handoff.error, kv.Expired) for handoff in others)
    assert eventually(lambda: not receiver.other.renew("r1", MAX_WAIT))
    receiver.other.receive("r0", kv.Blocks([0])).wait()
    oldest.wait()


@in_both_modes
@pytest.mark.parametrize("first", ["offer", "decline", "receiver's abort", "sender's abort"])
def test_an_abort_before_the_other_side_begins_fails_that_side_at_once(local_pair, mode, first):
    sender, receiver = local_pair()

    def send():
        return sender.other.send("r", BLOCKS, mode=mode, lease=1e6)

    if first == "offer":
        late = send()
        assert eventually(lambda: receiver.other.renew("r", 1))
        receiver.other.decline("r")
    elif first == "sender's abort":
        send().abort("the client left")
        late = receiver.other.receive("r", BLOCKS, lease=1e6)
    else:
        receiver.other.decline("r") if first == "decline" else receiver.other.receive("r", BLOCKS).abort()
        late = send()
    with pytest.raises(kv.Aborted):
        late.wait(MAX_WAIT)

    # Both sides have seen the failure, so the name can be used again.
    again = send()
    receiver.other.receive("r", BLOCKS).wait(MAX_WAIT)
    again.wait(MAX_WAIT)


@on_some_routes
@in_both_modes
@pytest.mark.parametrize("aborter", ["sender", "receiver"])
def test_after_an_abort_nothing_touches_the_blocks(process_pair, mode, aborter):
    sender, receiver = process_pair(Shape(widths=(256,), block_tokens=16, blocks=64))
    blocks = kv.Blocks(range(64))
    for request in "abc":
        sender.fill(request, blocks)
        sent = sender.other.send(request, blocks, mode=mode)
        received = receiver.other.receive(request, blocks)
        aborted_rank, handoff = (sender, sent) if aborter == "sender" else (receiver, received)
        handoff.abort()
        assert handoff.done()
        aborted_rank.fill("the next request", blocks)
        # A receiver that succeeded before the abort came must have the right bytes.
        if remote_outcome(received) is None and aborter == "sender":
            receiver.expect(request, blocks)
            assert receiver.matches()
        assert remote_outcome(sent) is not None or received.error is None
        assert aborted_rank.matches()
        assert sender.tickets() == receiver.tickets() == 0


@on_route(MAPPED)
def test_an_abort_that_cant_be_fenced_says_so_and_ends_later(process_pair):
    for sender, receiver, received in large_receives(process_pair, timeout=0.5):
        with sender.process.frozen():
            if not is_caught_in_mid_copy(received):
                continue
            error = blocks_in_use(received.abort)
            assert error
            assert not isinstance(error, crossdock.Error | TimeoutError)
            assert not received.done()
        assert eventually(received.done)
        assert receiver.tickets() == 0
        return


STEPS = "connected", "one side began", "both began", "one layer moved", "all is ready"


@on_routes(lambda route: route in (MAPPED, TCP))
@in_both_modes
@pytest.mark.parametrize("killed", ["sender", "receiver"])
@pytest.mark.parametrize("step", STEPS)
def test_a_death_at_any_step_leaks_no_block(process_pair, mode, killed, step):
    ranks = dict(zip(("sender", "receiver"), process_pair(), strict=True))
    sender, receiver = ranks.values()
    dying = ranks.pop(killed)
    ((role, survivor),) = ranks.items()
    sender.fill("r", BLOCKS)
    handoffs = {}

    def begin(side):
        if side == "sender":
            handoffs[side] = sender.other.send("r", BLOCKS, mode=mode, stream=True, lease=1e6)
        else:
            handoffs[side] = receiver.other.receive("r", BLOCKS, lease=1e6)

    def move_one_layer():
        handoffs["sender"].ready(0)
        initiator = sender if mode == "push" else receiver
        assert eventually(initiator.has_moved_data)

    steps = [lambda: begin(killed), lambda: begin(role), move_one_layer, lambda: handoffs["sender"].ready()]
    for action in steps[: STEPS.index(step)]:
        action()
    dying.process.kill()
    if role not in handoffs:
        begin(role)

    error = remote_outcome(handoffs[role])
    assert isinstance(error, crossdock.PeerLost) or (error is None and step == "all is ready")
    assert survivor.tickets() == 0
    if error is None and role == "receiver":
        receiver.expect("r", BLOCKS)
    else:
        survivor.fill("the next request", BLOCKS)
    assert survivor.matches()


@on_route(CROSS_MEMORY)
@in_both_modes
def test_a_frozen_sender_fails_the_receiver_and_writes_nothing_later(process_pair, mode):
    sender, receiver = process_pair(timeout=0.5)
    sender.fill("r", BLOCKS)
    sent = sender.other.send("r", BLOCKS, mode=mode, stream=True, lease=1e6)
    received = receiver.other.receive("r", BLOCKS, lease=1e6)
    with sender.process.frozen():
        assert isinstance(remote_outcome(received), crossdock.Timeout)
    sent.ready()
    assert remote_outcome(sent) is not None
    assert receiver.matches()
    # The timeout has done the two workers no lasting harm.
    sender.other.send("again", BLOCKS, mode=mode)
    assert remote_outcome(receiver.other.receive("again", BLOCKS)) is None


@pytest.mark.parametrize("closed", ["worker", "endpoint"])
def test_closing_ends_hand_offs_on_both_sides(local_pair, closed):
    sender, receiver = local_pair()
    sent, received = sender.other.send("r", BLOCKS, stream=True), receiver.other.receive("r", BLOCKS)
    assert eventually(receiver.tickets)
    getattr(receiver, closed).close()
    assert isinstance(outcome(received), crossdock.Error)
    assert isinstance(outcome(sent), kv.Aborted | crossdock.PeerLost)
    assert isinstance(outcome(sender.other.send("later", BLOCKS, lease=1e6)), crossdock.PeerLost)
    with pytest.raises(ValueError, match="closed"):
        receiver.other.receive("later", BLOCKS)


@in_both_modes
def test_the_sender_succeeds_though_the_receiver_closes_the_moment_that_it_has_all(local_pair, mode):
    sender, receiver = local_pair()
    received = receiver.other.receive("r", BLOCKS)
    received._state.ended.then(receiver.endpoint.close)
    sent = sender.other.send("r", BLOCKS, mode=mode)
    sent.wait(MAX_WAIT)
    received.wait(MAX_WAIT)
    assert sent.nbytes == received.nbytes > 0


@in_both_modes
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_checksum_catches_blocks_that_changed(local_rank, mode, device):
    sender, receiver = local_rank(device=device), local_rank(device=device)
    connect([sender], [receiver])
    sender.fill("r", BLOCKS)
    sent = sender.other.send("r", BLOCKS, mode=mode, stream=True, checksum=True)
    received = receiver.other.receive("r", BLOCKS)
    sent.ready(0)
    initiator = sender if mode == "push" else receiver
    assert eventually(initiator.has_moved_data)
    receiver.pools["kv"].memory[0][0][1, 4, 1, 3, 15] ^= 1
    sent.ready()
    assert isinstance(outcome(received), kv.Corrupted)
    assert isinstance(outcome(sent), kv.Corrupted)


def test_a_wait_that_is_cancelled_or_times_out_aborts(local_pair):
    sender, receiver = local_pair()

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(cancelled, 0.01)
        await asyncio.gather(sender.other.send("good", BLOCKS), receiver.other.receive("good", BLOCKS))

    cancelled, late = receiver.other.receive("cancelled", BLOCKS), receiver.other.receive("late", BLOCKS)
    asyncio.run(main())
    with pytest.raises(
        crossdock.Timeout, match=r"had not ended after 0\.01 s, and was waiting for .* to call send"
    ):
        late.wait(0.01)
    with receiver.other.receive("left", BLOCKS) as left:
        assert not left.done()
    assert all(handoff.done() and handoff.error for handoff in (cancelled, late, left))


@on_routes(lambda route: route.name == "cuda-legacy")
@in_both_modes
def test_layers_leave_after_their_kernels_and_arrive_after_the_receivers_kernels(process_pair, mode):
    sender, receiver = process_pair()
    received = receiver.process.run(zero_slowly_and_receive, receiver)
    sender.process.run(prefill_slowly, sender, mode).wait()
    received.wait()
    receiver.expect("r", BLOCKS)
    assert receiver.matches()


def zero_slowly_and_receive(rank):
    import torch

    torch.cuda._sleep(400_000_000)
    for (layer,) in rank.pools["kv"].memory:
        layer.fill_(0xEE)
    return rank.other.receive("r", BLOCKS)


def prefill_slowly(rank, mode):
    import torch

    rank.fill("r", BLOCKS)
    layers = [layer for (layer,) in rank.pools["kv"].memory]
    finals = [layer.clone() for layer in layers]
    for layer in layers:
        layer.zero_()
    torch.cuda.synchronize()
    sent = rank.other.send("r", BLOCKS, mode=mode, stream=True)
    for index, layer in enumerate(layers):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000 * (3 - index))
            layer.copy_(finals[index])
            sent.ready(index)
    torch.cuda.synchronize()
    return sent


@on_some_routes
def test_64_hand_offs_at_once_all_end_right(cluster):
    rng = random.Random(0)
    shape = Shape(widths=(64,), block_tokens=16, blocks=128)
    nodes = [cluster.holder(), cluster.holder(), cluster.owner(), cluster.owner()]
    shapes = shape, shape, shape, replace(shape, axes="block kv head token dim")
    ranks = [node.run(Rank, node, shape, device_of(node)) for node, shape in zip(nodes, shapes, strict=True)]
    free = [rng.sample(range(128), 128) for _ in ranks]
    sides = {
        (a, b): ranks[a].connect(ranks[b].worker.manifest)
        for a in range(4)
        for b in range(4)
        if a // 2 != b // 2
    }

    requests, actions = [], []
    for index in range(64):
        request, source, target, tokens = f"r{index}", index % 2, 2 + index // 2 % 2, rng.randint(49, 64)
        theirs, ours = (kv.Blocks([free[rank].pop() for _ in range(4)], tokens) for rank in (source, target))
        ranks[source].fill(request, theirs)
        sent = sides[source, target].send(
            request, theirs, mode=rng.choice(["push", "pull"]), stream=True, checksum=index % 5 == 0
        )
        received = sides[target, source].receive(request, ours)
        aborted = rng.random() < 0.3
        requests.append((request, ranks[target], ours, sent, received, aborted))
        actions += [(sent.ready, layer) for layer in shape.layers]
        actions += [(rng.choice([sent, received]).abort, "a test")] * aborted
    rng.shuffle(actions)
    for action, argument in actions:
        action(argument)

    failures = 0
    for request, rank, blocks, sent, received, aborted in requests:
        errors = remote_outcome(sent), remote_outcome(received)
        assert aborted or errors == (None, None)
        assert errors[0] is not None or errors[1] is None
        rank.expect(request, blocks) if errors[1] is None else rank.fill("the next request", blocks)
        failures += errors[1] is not None
    assert failures > 0
    assert all(rank.matches() and rank.tickets() == 0 for rank in ranks)
