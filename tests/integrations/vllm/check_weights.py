"""A real vLLM server of two tensor-parallel ranks takes updates, and then writes the new model's tokens."""

import base64
import contextlib
import re
import sys

import crossdock
import pytest
import torch
import transformers
from crossdock import weights
from servers import OPTIONS, Process

pytestmark = pytest.mark.timeout(1800)

PROMPT, TOKENS = list(range(10, 40)), 8
CONFIG = transformers.LlamaConfig(
    vocab_size=512,
    hidden_size=256,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.1,  # With the usual small weights, the layers would hardly affect the tokens.
    attention_bias=True,
    tie_word_embeddings=True,
)


class Trainer:
    """Two ranks, which each hold half of the rows of every tensor."""

    def __init__(self, endpoint):
        torch.manual_seed(0)
        self.model = transformers.LlamaForCausalLM(CONFIG).eval().requires_grad_(False)
        # vLLM loads the tied embedding under both of its names, so it counts twice.
        self.nbytes = sum(tensor.nbytes for tensor in self.model.state_dict().values())
        self.endpoint, self.version = endpoint, 0
        self.sources = [weights.Source(endpoint, self.shards(rank)) for rank in range(2)]

    def shards(self, rank):
        return {
            name: weights.Shard(each.chunk(2)[rank], each.shape, (rank * len(each) // 2, 0)[: each.ndim])
            for name, each in self.model.state_dict().items()
        }

    def step(self, share=1.0):
        """Changes that share of the values. Returns the offers."""
        for parameter in self.model.parameters():
            parameter += (torch.rand_like(parameter) < share) * torch.randn_like(parameter) * 0.1 / share**0.5
        self.version += 1
        return [source.publish(self.version, delta=share < 1) for source in self.sources]

    def tokens(self):
        tokens = list(PROMPT)
        for _ in range(TOKENS):
            tokens.append(int(self.model(torch.tensor([tokens])).logits[0, -1].argmax()))
        return tokens[len(PROMPT) :]


class Server(Process):
    def __init__(self, folder):
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *OPTIONS.split()]
        command += ["--host=127.0.0.1", "--tensor-parallel-size=2", "--skip-tokenizer-init"]
        command += ['--weight-transfer-config={"backend": "crossdock"}']
        super().__init__(folder, lambda port: [*command, f"--port={port}"], {"VLLM_SERVER_DEV_MODE": "1"})

    def tokens(self):
        return self.complete(PROMPT, TOKENS, ignore_eos=True, return_token_ids=True)["choices"][0][
            "token_ids"
        ]

    def post(self, path, **body):
        connection = self.send(path, body)
        with connection.getresponse() as response:
            if response.status != 200:
                raise RuntimeError(response.read().decode())

    def update(self, *offers_by_rank):
        """One list of offers goes to every rank."""
        infos = [{"offers": [base64.b64encode(offer).decode() for offer in each]} for each in offers_by_rank]
        self.post("start_weight_update")
        self.post("update_weights", update_info=infos if len(infos) > 1 else infos[0])
        self.post("finish_weight_update")

    def discard_late_errors(self):
        """vLLM reports the first rank's error at once, and the second rank's at some later call."""
        for _ in range(3):
            with contextlib.suppress(RuntimeError):
                self.post("init_weight_transfer_engine", init_info={})

    def bytes_moved(self, version):
        found = re.findall(rf"Loaded version {version}, for which (\d+) bytes", self.log.read_text())
        assert len(found) == 2
        return max(map(int, found))


@pytest.fixture(scope="module")
def trainer():
    with crossdock.Endpoint(listen="127.0.0.1") as endpoint:
        yield Trainer(endpoint)


@pytest.fixture(scope="module")
def server(trainer, tmp_path_factory):
    trainer.model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    with Server(folder) as made:
        made.wait_until_ready()
        assert made.tokens() == trainer.tokens()
        yield made


def test_each_rank_reads_its_half_and_the_server_writes_the_new_models_tokens(trainer, server):
    for _ in range(2):
        before = trainer.tokens()
        server.post("pause")
        server.update(trainer.step())
        server.post("resume")
        assert server.tokens() == trainer.tokens() != before
        assert server.bytes_moved(trainer.version) < 0.51 * trainer.nbytes


def test_a_delta_moves_under_a_twentieth(trainer, server):
    server.update(trainer.step())
    before = trainer.tokens()
    server.update(trainer.step(0.01))
    assert server.tokens() == trainer.tokens() != before
    assert server.bytes_moved(trainer.version) < trainer.nbytes / 2 / 20


def test_no_rank_loads_a_version_that_one_rank_cannot_fetch(trainer, server):
    before = server.tokens()
    retired = trainer.step()
    for source in trainer.sources:
        source.retire(trainer.version)
    offers = trainer.step()
    with pytest.raises(RuntimeError, match="another rank has failed"):
        server.update(offers, retired)
    assert server.tokens() == before
    server.discard_late_errors()
    server.update(offers)
    assert server.tokens() == trainer.tokens() != before


def test_offers_that_lack_a_parameter_are_refused(trainer, server):
    before = server.tokens()
    trainer.step()
    state = {name: each for name, each in trainer.model.state_dict().items() if "layers.1.mlp" not in name}
    with pytest.raises(RuntimeError, match=r"no offer has a tensor for .*layers\.1\.mlp"):
        server.update([weights.Source(trainer.endpoint, state).publish(trainer.version)])
    assert server.tokens() == before
