"""The connector between two processes whose caches are on a GPU, driven as vLLM's worker drives it."""

import contextlib

import pytest
from crossdock import directory
from harness.process import ProcessSpec
from harness.waiting import eventually

from connectors.test_vllm_handoffs import (
    HYBRID,
    complete,
    name_decoder_first,
    prefill,
    prompt_of,
    require_loaded,
    settle,
)
from connectors.toy_model import Setup

pytestmark = pytest.mark.gpu

# Each kind of memory, with the transport that two servers on one host must choose for it.
KINDS = {"cudaMalloc": "cuda_ipc", "virtual, with descriptors": "cuda_ipc", "virtual, with no handle": "shm"}


def make_engine(setup, kind):
    from connectors.gpu_engine import GpuEngine  # Only the helpers import torch.

    return GpuEngine(setup, kind)


@pytest.fixture
def engines(pool, tmp_path, kind):
    (key_file := tmp_path / "key").write_text(directory.new_key())
    spec = ProcessSpec(torch=True)
    pool.prepare(spec, spec)
    with contextlib.ExitStack() as stack:
        made = []
        for tp in 2, 1:
            stack.callback(pool.release, process := pool.take(spec))
            made.append(process.run(make_engine, Setup(HYBRID, tp=tp, key_file=str(key_file)), kind))
            stack.callback(made[-1].close)
        yield made


def pull_and_push(prefiller, decoder, seed):
    prompt = prompt_of(100, seed)
    require_loaded(complete(decoder, prompt, prefill(prefiller, prompt), beside=[prefiller]))
    prompt = prompt_of(100, seed + 1)
    to_prefiller, to_decoder = name_decoder_first(prefiller, decoder)
    prefiller.add(prompt, to_prefiller)
    outcome = decoder.add(prompt, to_decoder)
    settle(decoder, prefiller)
    require_loaded(outcome)


@pytest.mark.parametrize("kind", KINDS)
def test_every_value_arrives_after_its_kernel_before_and_after_sleep(engines, kind):
    pull_and_push(*engines, seed=0)
    assert [engine.transports() for engine in engines] == 2 * [[KINDS[kind]]]
    for seed, (sleeper, other) in enumerate([engines, engines[::-1]], 1):
        sleeper.sleep()
        # The GPU gets the memory back only once no peer has it mapped.
        assert eventually(lambda other=other: other.mappings() == 0)
        sleeper.wake()
        pull_and_push(*engines, seed=2 * seed)
