"""Real SGLang prefills in one server and decodes in another, through the NIXL plugin."""

import contextlib
import itertools
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from servers import MODEL, long_prompt, wait_for
from sglang_server import Server

pytestmark = pytest.mark.timeout(1800)

BOOTSTRAP_PORT, CHUNK_TOKENS, TOKENS = 8998, 128, 6
OPTIONS = f"""--disaggregation-transfer-backend=nixl --disaggregation-bootstrap-port={BOOTSTRAP_PORT}
    --chunked-prefill-size={CHUNK_TOKENS} --page-size=1"""
DECODE = "--disaggregation-mode=decode --disaggregation-decode-retraction-backup=cpu_tensor"

_rooms = itertools.count(1)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    plugins = subprocess.check_output([sys.executable, "-m", "crossdock", "nixl", "path"], text=True).strip()
    # NIXL then has no other backend, so a cache that arrives has come through crossdock.
    environment = {"NIXL_PLUGIN_DIR": plugins, "SGLANG_DISAGGREGATION_NIXL_BACKEND": "CROSSDOCK"}
    logs = tmp_path_factory.mktemp("logs")
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(Server(logs, MODEL, f"{OPTIONS} {role}", environment))
            for role in ("--disaggregation-mode=prefill", DECODE)
        ]
        yield [server.wait_until_ready() for server in started]


@pytest.fixture(scope="module")
def case():
    """Gives the tokens of a prompt, and those that the model continues it with in one process."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def case(text):
        prompt = tokenizer.encode(text)
        whole = model.generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=TOKENS, eos_token_id=[]
        )
        return prompt, whole[0, len(prompt) :].tolist()

    return case


def new_room():
    return {"bootstrap_host": "127.0.0.1", "bootstrap_port": BOOTSTRAP_PORT, "bootstrap_room": next(_rooms)}


def route(pair, prompt):
    """Does what SGLang's router does: it sends a request to both servers at once."""
    room = new_room()
    with ThreadPoolExecutor(2) as threads:
        _, decoded = threads.map(lambda server: server.tokens(prompt, TOKENS, **room), pair)
    return decoded


def test_short_chunked_and_repeated_prompts_give_the_models_tokens(pair, case):
    short, chunked = case("Water boils at a temperature of"), case(long_prompt(30))
    assert len(chunked[0]) > 2 * CHUNK_TOKENS
    for prompt, expected in short, chunked, chunked:
        assert route(pair, prompt) == expected


def test_concurrent_requests_each_get_their_own_cache(pair, case):
    words = "tangerine", "walnut", "violin", "harbour"
    prompts, expected = zip(*(case(long_prompt(3 + n, word)) for n, word in enumerate(words)), strict=True)
    assert len(set(map(tuple, expected))) == len(words)
    with ThreadPoolExecutor(len(words)) as threads:
        assert tuple(threads.map(lambda prompt: route(pair, prompt), prompts)) == expected


def test_a_killed_decoder_fails_its_request_and_the_prefiller_lives(pair):
    """This must be the last test. The prefill takes many chunks, and the decoder dies after the first."""
    (prefiller, decoder), room, prompt = pair, new_room(), list(range(1000, 2000))
    chunks = prefiller.log.read_text().count("Prefill batch")
    with ThreadPoolExecutor(2) as threads:
        prefilled, _ = (threads.submit(server.tokens, prompt, TOKENS, **room) for server in pair)
        wait_for(lambda: prefiller.log.read_text().count("Prefill batch") > chunks, "the first chunk")
        decoder.signal(signal.SIGKILL)
        with pytest.raises(RuntimeError, match="transfer failed"):
            prefilled.result()
    assert "crossdock: " in prefiller.log.read_text()
    prefiller.wait_until_ready()
