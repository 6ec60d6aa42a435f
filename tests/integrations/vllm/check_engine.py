"""The connector in vLLM's own engine, with no model: CI's tests, and those that need vLLM's scheduler."""

import functools
import inspect

import pytest
from connectors.test_vllm_handoffs import *  # noqa: F403
from connectors.test_vllm_handoffs import (
    HYBRID,
    complete,
    name_decoder_first,
    prefill,
    prompt_of,
    require_loaded,
    settle,
)
from connectors.toy_model import Setup, run
from crossdock.connectors.vllm import _model
from crossdock.connectors.vllm._connector import CrossdockConnector
from crossdock.connectors.vllm._params import ID, new_token
from modelless import HAS_MANAGER_CONFIGS, VllmEngine, make_config
from vllm.distributed.kv_transfer.kv_connector.v1 import base


@pytest.fixture
def options():
    return {}


@pytest.fixture
def engine_class(options):
    return functools.partial(VllmEngine, **options)


@pytest.mark.parametrize("layers", [("full", "full"), ("full", "window"), HYBRID])
@pytest.mark.parametrize(
    "options", [{"prefix_caching": True, "asynchronous": flag} for flag in (False, True)]
)
def test_prefix_hits_on_either_side_leave_every_value_right(start, layers):
    prefiller, decoder = start(layers=layers, blocks=300), start(layers=layers, blocks=300)
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    loaded = []
    for number, length in enumerate([129, 129, 130, 97, 200, 145, 200, 161]):
        prompt, before = prompt_of(length), decoder.observed["loaded_bytes"]
        if number % 2:
            named = {ID: new_token()}
            prefiller.add(prompt, to_prefiller | named)
            params = to_decoder | named
        else:
            params = prefill(prefiller, prompt)
        require_loaded(complete(decoder, prompt, params, 2, beside=[prefiller]), 2)
        settle(prefiller, decoder)
        loaded.append(decoder.observed["loaded_bytes"] - before)
        assert not complete(
            decoder, [*prompt[: length - 20], 5, 5]
        ).failed  # It reads what loads have cached.
    assert loaded[0] > loaded[1] == 0


@pytest.mark.parametrize("options", [{"asynchronous": flag} for flag in (False, True)])
def test_small_caches_preempt_but_neither_deadlock_nor_leak(start):
    """The decoder gets the requests in the opposite order, and each cache holds only two of them."""
    prefiller, decoder = start(blocks=34), start(blocks=34)
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    requests = [(prompt_of(230, seed), {ID: new_token()}) for seed in range(8)]
    for prompt, named in requests:
        prefiller.add(prompt, to_prefiller | named)
    outcomes = [decoder.add(prompt, to_decoder | named, 40) for prompt, named in reversed(requests)]
    settle(prefiller, decoder)
    assert all(outcome.ended and not outcome.failed for outcome in outcomes)
    assert any(outcome.computed > 40 for outcome in outcomes), "the decoder has pre-empted nothing"


@pytest.mark.parametrize("options", [{"policy": "recompute"}])
def test_a_failed_load_is_computed_if_the_policy_says_so(start):
    prefiller, decoder = start(layers=HYBRID), start(layers=HYBRID)
    name_decoder_first(prefiller, decoder)
    params = prefill(prefiller, prompt_of(90))
    prefiller.close()
    for each in params, {"do_remote_prefill": True}:
        require_loaded(complete(decoder, prompt_of(90), each), 90)
    settle(decoder)


def test_a_decoder_that_is_full_keeps_the_offer_of_a_queued_request_alive(start):
    prefiller, decoder = start(lease=3), start(lease=3, blocks=34)
    name_decoder_first(prefiller, decoder)
    hog = decoder.add(prompt_of(400), max_tokens=100)
    run([decoder], lambda: hog.computed >= 400)
    queued = decoder.add(prompt_of(200, 1), prefill(prefiller, prompt_of(200, 1)))
    decoder.step()
    prefill(prefiller, prompt_of(9, 2))
    run([prefiller], lambda: prefiller.observed["expired_offers"])  # That is the later offer.
    settle(prefiller, decoder)
    require_loaded(queued)


@pytest.mark.parametrize(
    ("section", "field", "value", "words"),
    [
        ("parallel_config", "decode_context_parallel_size", 2, "decode context"),
        ("parallel_config", "enable_fault_tolerance", True, "enable_fault_tolerance"),
        ("cache_config", "use_replayssm", True, "ReplaySSM"),
        ("kv_transfer_config", "kv_connector_extra_config", {"leese": 3}, "leese"),
        ("kv_transfer_config", "kv_connector_extra_config", {"lease": 0}, "lease"),
    ],
)
def test_what_is_not_supported_is_refused_at_the_start(section, field, value, words):
    config = make_config(Setup())
    setattr(getattr(config, section), field, value)
    with pytest.raises(ValueError, match=words):
        CrossdockConnector(config, base.KVConnectorRole.SCHEDULER, None)


def test_sleep_mode_needs_the_hooks_of_the_newest_release():
    config = make_config(Setup())
    config.model_config.enable_sleep_mode = True
    if not HAS_MANAGER_CONFIGS:
        with pytest.raises(ValueError, match="sleep mode"):
            _model.require_supported(config)
        return
    _model.require_supported(config)
    assert CrossdockConnector.supports_sleep_mode(config.kv_transfer_config)
    access = CrossdockConnector.kv_cache_access(config.kv_transfer_config)
    assert access == base.KVCacheAccess.REGISTERS | base.KVCacheAccess.LEGACY_IPC


def test_every_hook_has_the_parameters_that_vllm_gives_it():
    newer = {"kv_cache_access", "supports_transfer_polling", "unregister_kv_caches", "restore_kv_caches"}
    hooks = {name for name in vars(CrossdockConnector) if not name.startswith("_")}
    for name in hooks if HAS_MANAGER_CONFIGS else hooks - newer:
        theirs = getattr(base.KVConnectorBase_V1, name, None) or getattr(base.SupportsHMA, name)
        if not isinstance(theirs, property):
            ours = getattr(CrossdockConnector, name)
            assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters), (
                name
            )
