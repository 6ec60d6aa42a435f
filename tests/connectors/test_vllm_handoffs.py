"""The connector between two engines, whose model fails a test if it reads one wrong value.

`make test-vllm` runs these tests again on vLLM's own engine.
"""

import json
import random

import pytest
from crossdock import directory
from crossdock.connectors.vllm import _loads
from crossdock.connectors.vllm._outcomes import Outcomes
from crossdock.connectors.vllm._params import ID, PREFILLER, RECEIPT, new_token
from crossdock.connectors.vllm._rank import MAX_IDLE_WAIT_SECONDS

from connectors.toy_model import Setup, run

PREFILL = {"do_remote_decode": True}
HYBRID = "full", "mamba", "window", "mamba", "full", "window"


@pytest.fixture
def start(engine_class, tmp_path):
    """Makes an engine from the fields of a `Setup`."""
    key_file, engines = tmp_path / "key", []
    key_file.write_text(directory.new_key())

    def start(**fields):
        engines.append(engine_class(Setup(**{"key_file": str(key_file)} | fields)))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(10, 1000), k=length)


def complete(engine, *arguments, beside=(), **options):
    outcome = engine.add(*arguments, **options)
    run([engine, *beside], lambda: outcome.ended)
    return outcome


def prefill(engine, prompt, **options):
    return complete(engine, prompt, PREFILL, **options).params


def name_decoder_first(prefiller, decoder):
    """Returns what the proxy would give the prefiller and the decoder."""
    prompt = prompt_of(3, new_token())
    params = prefill(prefiller, prompt)
    complete(decoder, prompt, params)
    settle(prefiller, decoder)
    named = {PREFILLER: params[PREFILLER], ID: new_token()}
    return PREFILL | named, {"do_remote_prefill": True} | named


def settle(*engines):
    run(engines, lambda: all(engine.is_idle() for engine in engines))
    assert [engine.used_blocks() for engine in engines] == len(engines) * [0]


def require_loaded(outcome, tokens=1):
    assert (outcome.failed, outcome.computed) == (False, tokens)


PAIRS = {
    "alike": ({}, {}),
    "TP 1 to 2": ({}, {"tp": 2}),
    "TP 4, with shared heads, to 1": ({"tp": 4}, {}),
    "blocks of 16 to 48": ({}, {"block": 48}),
    "kernel blocks": ({"block": 64, "kernel_block": 16}, {"block": 32}),
    "packed blocks": ({"packed": True}, {"packed": True, "tp": 2}),
    "latent": ({"layers": ("latent", "latent"), "tp": 2}, {"layers": ("latent", "latent")}),
    "draft": 2 * ({"layers": ("full", "full", "draft")},),
    "window": 2 * ({"layers": ("window", "window")},),
    "hybrid, TP 2 to 1": ({"layers": HYBRID, "tp": 2}, {"layers": HYBRID}),
    "hybrid, PP 3 to TP 2 and PP 2": ({"layers": HYBRID, "pp": 3}, {"layers": HYBRID, "tp": 2, "pp": 2}),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_a_decoder_gets_every_value_and_computes_only_the_last_token(start, pair):
    prefiller, decoder = (start(**fields) for fields in PAIRS[pair])
    for length in 2, 65, 152:
        prompt = prompt_of(length, length)
        require_loaded(complete(decoder, prompt, prefill(prefiller, prompt), 3, beside=[prefiller]), 3)

        prompt = prompt_of(length, 1000 + length)
        to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
        pushed = prefiller.add(prompt, to_prefiller)
        require_loaded(complete(decoder, prompt, to_decoder, 3, beside=[prefiller]), 3)
        settle(prefiller, decoder)
        assert pushed.params[ID] == to_decoder[ID]
    assert prefiller.observed["pushed_bytes"] > 0


@pytest.mark.parametrize(("layers", "batch_ends"), [(2, [0, 1]), (9, [2, 4, 5, 6, 7, 8])])
def test_a_batch_of_layers_arrives_before_the_next_is_computed(start, layers, batch_ends):
    prefiller, decoder = start(layers=layers * ("full",)), start(layers=layers * ("full",))
    prompt = prompt_of(128)
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    prefiller.add(prompt, to_prefiller)
    outcome, seen = decoder.add(prompt, to_decoder), []

    def after_layer(layer):
        if layer in batch_ends:
            run([decoder], lambda: all((decoder.tensors(n)[0] > 1).any() for n in range(layer + 1)))
            seen.append(layer)

    for layer in range(layers):
        decoder.tensors(layer)[0][:] = 0
    prefiller.step(after_layer)
    run([prefiller, decoder], lambda: outcome.ended)
    assert seen == batch_ends
    require_loaded(outcome)


def test_a_step_waits_only_if_the_decoder_has_nothing_but_pushes_to_expect(start, monkeypatch):
    prefiller, decoder, waits, take = start(), start(), [], Outcomes.take
    monkeypatch.setattr(Outcomes, "take", lambda self, seconds: waits.append(seconds) or take(self, seconds))
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    assert not any(waits)
    pushed = decoder.add(prompt_of(100), to_decoder)
    run([decoder], lambda: waits[-1] == MAX_IDLE_WAIT_SECONDS)
    waits.clear()
    require_loaded(complete(decoder, prompt_of(9, 1), None, 20), 28)
    assert not any(waits)
    prefiller.add(prompt_of(100), to_prefiller)
    settle(prefiller, decoder)
    require_loaded(pushed)


def test_a_decoder_takes_no_blocks_until_the_prefill_has_begun(start):
    prefiller, decoder = start(), start()
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    early = decoder.add(prompt_of(100), to_decoder)
    require_loaded(complete(decoder, prompt_of(50, 1), prefill(prefiller, prompt_of(50, 1))))
    assert decoder.used_blocks() == 0
    prefiller.add(prompt_of(100), to_prefiller)
    settle(prefiller, decoder)
    require_loaded(early)


def test_blocks_stay_pinned_while_other_requests_come_and_go(start):
    prefiller, decoder = start(layers=HYBRID), start(layers=HYBRID)
    params = prefill(prefiller, prompt_of(150))
    for seed in range(1, 12):
        complete(prefiller, prompt_of(150, seed))
    assert prefiller.used_blocks() > 0
    require_loaded(complete(decoder, prompt_of(150), params))
    settle(prefiller, decoder)


@pytest.mark.parametrize("layers", [("full", "full"), HYBRID])
def test_a_push_that_is_preempted_is_offered_again_under_a_new_id(start, layers):
    prefiller, decoder = start(layers=layers), start(layers=layers)
    prompt = prompt_of(200)
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    prefilled, early = prefiller.add(prompt, to_prefiller), decoder.add(prompt, to_decoder)
    run([prefiller], lambda: prefilled.computed)
    prefiller.preempt(prefilled)
    run([prefiller, decoder], lambda: prefilled.ended and early.ended)
    assert early.failed
    assert prefilled.params[ID] != to_decoder[ID]
    require_loaded(complete(decoder, prompt, prefilled.params))
    settle(prefiller, decoder)


@pytest.mark.parametrize("seed", range(3))
def test_aborts_at_any_step_leak_no_block_and_spoil_no_other_request(start, seed):
    fields = {"layers": HYBRID, "blocks": 400}
    prefiller, decoder, dice = start(**fields, tp=2), start(**fields), random.Random(seed)
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    kept, doomed = [], []
    for number in range(12):
        prompt, named = prompt_of(dice.randrange(2, 150), number), {ID: new_token()}
        prefilled, decoded = (
            prefiller.add(prompt, to_prefiller | named),
            decoder.add(prompt, to_decoder | named),
        )
        if number % 3:
            doomed.append([(decoder, decoded), (prefiller, prefilled)][: 1 + number % 2])
        else:
            kept.append(decoded)
    dice.shuffle(doomed)
    for outcomes in doomed:
        for engine in dice.choices([prefiller, decoder], k=4):
            engine.step()
        for engine, outcome in outcomes:
            if not outcome.ended:
                engine.abort(outcome)
    settle(prefiller, decoder)
    for outcome in kept:
        require_loaded(outcome)


@pytest.mark.parametrize("steps", [0, 1])
def test_an_aborted_prefill_fails_its_waiting_decoder(start, steps):
    prefiller, decoder = start(), start()
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    prefilled, early = prefiller.add(prompt_of(300), to_prefiller), decoder.add(prompt_of(300), to_decoder)
    run([prefiller], lambda: prefilled.computed >= steps)
    prefiller.abort(prefilled)
    settle(prefiller, decoder)
    assert early.failed


def test_a_request_that_is_aborted_in_the_queue_frees_its_prefiller(start):
    prefiller, decoder = start(), start()
    decoder.abort(decoder.add(prompt_of(40), prefill(prefiller, prompt_of(40))))
    settle(prefiller, decoder)


def test_an_offer_that_no_decoder_takes_expires_and_its_late_decoder_fails(start):
    prefiller, decoder = start(lease=1), start()
    params = prefill(prefiller, prompt_of(40))
    settle(prefiller)
    assert prefiller.observed["expired_offers"] == 1
    assert complete(decoder, prompt_of(40), params).failed
    settle(decoder)


def test_a_failed_forward_pass_sends_nothing(start):
    prefiller, decoder = start(), start()
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    prefiller.add(prompt_of(40), to_prefiller)
    early = decoder.add(prompt_of(40), to_decoder)
    with pytest.raises(ZeroDivisionError):
        prefiller.step(lambda layer: 1 / 0)
    run([decoder], lambda: early.ended)
    assert early.failed


def test_a_dead_prefiller_fails_only_its_own_requests(start):
    dead, live, decoder = start(), start(), start()
    to_prefiller, to_decoder = name_decoder_first(dead, decoder)
    half = dead.add(prompt_of(300), to_prefiller)
    outcomes = [
        decoder.add(prompt_of(300), to_decoder),
        decoder.add(prompt_of(9), to_decoder | {ID: new_token()}),
    ]
    run([dead], lambda: half.computed)
    run([decoder], decoder.used_blocks)
    dead.close()
    require_loaded(complete(decoder, prompt_of(50, 1), prefill(live, prompt_of(50, 1))))
    settle(live, decoder)
    assert all(outcome.failed for outcome in outcomes)


def test_a_prefiller_that_is_gone_before_the_first_contact_fails_its_request(start, monkeypatch, caplog):
    monkeypatch.setattr("crossdock.connectors.vllm._scheduler.FETCH_SECONDS", 0.1)
    prefiller, decoder = start(), start()
    params = prefill(prefiller, prompt_of(40))
    prefiller.close()
    assert complete(decoder, prompt_of(40), params).failed
    assert "does not answer" in caplog.text
    settle(decoder)


def test_a_restarted_prefiller_pushes_nothing_under_its_old_address(start):
    old, new, decoder = start(), start(), start()
    to_prefiller, _ = name_decoder_first(old, decoder)
    params = complete(new, prompt_of(40), to_prefiller).params
    assert params[PREFILLER] != to_prefiller[PREFILLER]
    require_loaded(complete(decoder, prompt_of(40), params))


def test_an_idle_prefiller_is_forgotten_and_found_again(start, monkeypatch):
    monkeypatch.setattr(_loads, "IDLE_SECONDS", 0)
    fetches, client = [], directory.Client
    prefiller, decoder = start(), start()
    monkeypatch.setattr(directory, "Client", lambda *a, **k: fetches.append(a) or client(*a, **k))
    for seed in range(2):
        require_loaded(complete(decoder, prompt_of(40, seed), prefill(prefiller, prompt_of(40, seed))))
        settle(prefiller, decoder)
    assert len(fetches) == 2


def test_junk_fails_only_its_own_request_and_makes_the_decoder_contact_nobody(start, monkeypatch):
    prefiller, decoder = start(), start()
    params = prefill(prefiller, prompt_of(40))
    signed, contacts = params[PREFILLER], []
    with monkeypatch.context() as patch:
        patch.setattr(directory, "Client", lambda *a, **k: contacts.append(a))
        values = [None, 7, [], {"a": 1}, "", "x" * 100_000, "\N{SNOWMAN}" * 32, signed + "\n"]
        junk = [
            {key: value} for key in (PREFILLER, ID, RECEIPT) for value in values if value or key != RECEIPT
        ]
        junk += [
            {PREFILLER: signed.replace("/1/", "/2/")},
            {PREFILLER: "127.0.0.1:9/" + signed.partition("/")[2]},
        ]
        outcomes = [decoder.add(prompt_of(40), params | each) for each in junk]
        settle(decoder)
    assert all(outcome.failed for outcome in outcomes)
    assert not contacts
    for ignored in "text", [1], {"do_remote_prefill": False}:
        require_loaded(complete(decoder, prompt_of(9, 1), ignored), 9)
    require_loaded(complete(decoder, prompt_of(40), params))
    for value in values:  # A prefiller takes junk for a request to be pulled.
        reply = complete(prefiller, prompt_of(9), PREFILL | {PREFILLER: signed, ID: value}).params
        require_loaded(complete(decoder, prompt_of(9), reply))
    settle(prefiller, decoder)


def test_a_request_gets_no_cache_but_that_of_its_own_prompt_and_salt(start):
    prefiller, decoder = start(), start()
    params = prefill(prefiller, prompt_of(40), cache_salt="mine")
    assert len(json.dumps(params)) < 400  # There is no room for a manifest.
    require_loaded(complete(decoder, prompt_of(40, 1), params, cache_salt="mine"), 40)
    require_loaded(complete(decoder, prompt_of(40), params, cache_salt="other"), 40)
    thief = decoder.add(prompt_of(40, 2), params | {RECEIPT: None}, cache_salt="mine")
    require_loaded(complete(decoder, prompt_of(5, 3), prefill(prefiller, prompt_of(5, 3))))
    assert (thief.computed, decoder.used_blocks()) == (0, 0)
    decoder.abort(thief)
    require_loaded(complete(decoder, prompt_of(40), params, cache_salt="mine"))
    settle(prefiller, decoder)


def test_a_push_of_another_prompt_fails_its_decoder_instead_of_hanging(start, caplog):
    prefiller, decoder = start(), start()
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    complete(prefiller, prompt_of(40), to_prefiller)
    hasty = start(lease=1)
    assert complete(hasty, prompt_of(40, 1), to_decoder).failed
    assert "other tokens" in caplog.text


def test_an_id_that_is_used_twice_harms_neither_request(start):
    prefiller, decoder = start(), start()
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    first, second = (prefiller.add(prompt_of(90), to_prefiller) for _ in range(2))
    samples = [decoder.add(prompt_of(90), to_decoder) for _ in range(2)]
    run([prefiller, decoder], lambda: all(outcome.ended for outcome in (first, second, *samples)))
    require_loaded(samples[0])
    assert not samples[1].failed
    require_loaded(complete(decoder, prompt_of(90, 1), to_decoder), 90)
    assert first.params[ID] == to_decoder[ID] != second.params[ID]
    require_loaded(complete(decoder, prompt_of(90), second.params))
    settle(prefiller, decoder)


def test_another_key_is_refused_with_advice(start, tmp_path, caplog):
    (tmp_path / "other").write_text(directory.new_key())
    prefiller, decoder = start(), start(key_file=str(tmp_path / "other"))
    assert complete(decoder, prompt_of(40), prefill(prefiller, prompt_of(40))).failed
    assert "Copy ~/.crossdock/directory.key" in caplog.text


MISFITS = {
    "model": ({}, {"model": "other"}),
    "layers": ({}, {"layers": 3 * ("full",)}),
    "packed blocks": ({"packed": True}, {"packed": True, "block": 32}),
    "window blocks": ({"layers": ("window",)}, {"layers": ("window",), "block": 32}),
    "role": ({}, {"role": "kv_producer"}),
}


@pytest.mark.parametrize("pair", MISFITS)
def test_a_cache_that_does_not_fit_fails_its_request(start, pair):
    prefiller, decoder = (start(**fields) for fields in MISFITS[pair])
    assert complete(decoder, prompt_of(40), prefill(prefiller, prompt_of(40))).failed
    require_loaded(complete(decoder, prompt_of(9)), 9)
    settle(decoder)


def test_nothing_is_offered_where_a_decoder_could_not_use_it(start):
    prefiller, decoder = start(layers=HYBRID), start(role="kv_consumer")
    assert prefill(prefiller, prompt_of(1)) is None
    assert prefill(prefiller, prompt_of(40), max_tokens=2) is None
    assert prefill(decoder, prompt_of(40)) is None
    settle(prefiller, decoder)


def test_hand_offs_go_on_after_both_sides_have_slept(start):
    prefiller, decoder = start(layers=HYBRID), start(layers=HYBRID)
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    stale = prefill(prefiller, prompt_of(40))
    for engine in prefiller, decoder:
        for call in engine.sleep, engine.sleep, engine.wake, engine.wake:
            call()
    assert complete(decoder, prompt_of(40), stale).failed
    prefiller.add(prompt_of(90, 1), to_prefiller)
    require_loaded(complete(decoder, prompt_of(90, 1), to_decoder, beside=[prefiller]))
    settle(prefiller, decoder)
