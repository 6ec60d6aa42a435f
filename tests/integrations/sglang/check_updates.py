"""A real SGLang server of two tensor-parallel ranks takes updates, and then writes the new model's tokens."""

import base64
import re

import crossdock
import pytest
import torch
from check_weights import PROMPT, TOKENS, Trainer
from crossdock import weights
from sglang_server import Server

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def trainer():
    with crossdock.Endpoint(listen="127.0.0.1") as endpoint:
        yield Trainer(endpoint)


@pytest.fixture(scope="module")
def server(trainer, tmp_path_factory):
    trainer.model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    with Server(folder, folder, "--tp-size=2", {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}) as made:
        assert made.wait_until_ready().tokens(PROMPT, TOKENS) == trainer.tokens()
        yield made


def encoded(offers):
    return {"offers": [base64.b64encode(offer).decode() for offer in offers]}


def update(server, payload, **more):
    server.post("begin_weight_update")
    try:
        server.post("plugin_weight_update", handler="crossdock", payload=payload, **more)
    finally:
        server.post("end_weight_update")


def bytes_moved(server, version):
    found = re.findall(rf"Loaded version {version}, for which (\d+) bytes", server.log.read_text())
    assert len(found) == 2
    return max(map(int, found))


def test_each_rank_reads_its_half_or_a_delta_and_the_server_writes_the_new_tokens(trainer, server):
    for changed, moved in (1.0, 0.51), (1.0, 0.51), (0.01, 0.025):
        before = trainer.tokens()
        update(server, encoded(trainer.step(changed)))
        assert server.tokens(PROMPT, TOKENS) == trainer.tokens() != before
        assert bytes_moved(server, trainer.version) < moved * trainer.nbytes


def test_an_update_that_fails_leaves_the_model_as_it_was(trainer, server):
    before, retired = server.tokens(PROMPT, TOKENS), trainer.step()
    for source in trainer.sources:
        source.retire(trainer.version)
    offers, state = trainer.step(), trainer.model.state_dict()
    lacking = {name: each for name, each in state.items() if "layers.1.mlp" not in name}
    misshapen = state | {"model.norm.weight": torch.ones(7)}
    sources = [weights.Source(trainer.endpoint, each) for each in (lacking, misshapen)]
    for payload, words in [
        (encoded(retired), "revoked"),
        (encoded([sources[0].publish(trainer.version)]), r"no offer has a tensor for .*layers\.1\.mlp"),
        (encoded([sources[1].publish(trainer.version)]), r"\[7\]"),
        (encoded(offers[:1]), "no offer has"),
        (encoded([b"junk"]), "offer"),
        ({}, "offers must be a list"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            update(server, payload)
        assert server.tokens(PROMPT, TOKENS) == before
    with pytest.raises(RuntimeError, match=r"^401"):
        update(server, encoded(offers), key="another")
    update(server, encoded(offers))
    assert server.tokens(PROMPT, TOKENS) == trainer.tokens() != before
