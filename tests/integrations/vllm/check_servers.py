"""CrossdockConnector under real vLLM servers. Whatever is handed off, the text must be a single server's."""

import contextlib
import json
import signal
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
import servers
from servers import long_prompt, wait_for

pytestmark = pytest.mark.timeout(1800)

SHORT, LONG = "Water boils at a temperature of", long_prompt(18)
CHUNKED = "--block-size=32 --max-num-batched-tokens=96 --max-num-seqs=32"  # The long prompt takes two steps.
LEASE = {"kv_connector_extra_config": {"lease": 20}}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def pair(logs):
    """Either may prefill. When a load fails, the first fails the request and the second computes it."""
    with (
        servers.server(logs, CHUNKED, **LEASE) as one,
        servers.server(logs, CHUNKED, kv_load_failure_policy="recompute", **LEASE) as two,
    ):
        yield one.wait_until_ready(), two.wait_until_ready()


@contextlib.contextmanager
def pushing(logs, prefiller, decoder):
    with servers.proxy(logs, prefiller, decoder) as proxy:
        proxy.wait_until_ready().text(SHORT, tokens=1)  # The proxy learns the prefiller's address from this.
        yield proxy


@contextlib.contextmanager
def growth(server, metric, by=None):
    before = server.metric(metric)
    yield
    wait_for(lambda: server.metric(metric) > before, f"{metric} to grow")
    assert by is None or server.metric(metric) == before + by


def outcome(server, prompt, **more):
    reply = server.complete(prompt, logprobs=0, **more)
    (choice,) = reply["choices"]
    return choice["text"], choice["logprobs"]["token_logprobs"], reply["usage"]["prompt_tokens"]


def require_no_blocks(*engines):
    for engine in engines:
        wait_for(lambda: engine.metric("kv_cache_usage_perc") == 0, "every block to be free")  # noqa: B023


def check_both_ways(logs, prefiller, decoder, prompts=(SHORT, LONG), tolerance=1e-3):
    """Checks a pull and a push of each prompt, with the log-probabilities and the tokens that were loaded."""
    failures = decoder.metric("crossdock_failed_loads_total")
    with pushing(logs, prefiller, decoder) as proxy:
        for prompt in prompts:
            text, logprobs, tokens = outcome(decoder, prompt)
            for way in "pulled", "pushed":
                with (
                    growth(prefiller, f"crossdock_{way}_bytes_total"),
                    growth(decoder, "external_prefix_cache_hits_total", by=tokens - 1),
                ):
                    fields = prefiller.prefill(prompt) if way == "pulled" else {}
                    found = outcome(decoder if fields else proxy, prompt, **fields)
                print(f"{tokens} tokens {way}: {found[0]!r}, {sum(found[1]):.5f} for {sum(logprobs):.5f}")
                assert found[:2] == (text, pytest.approx(logprobs, abs=tolerance))
    assert decoder.metric("crossdock_failed_loads_total") == failures
    require_no_blocks(prefiller, decoder)


def test_one_rank_to_one(logs, pair):
    check_both_ways(logs, *reversed(pair))


def test_a_prefix_that_the_decoder_has_is_not_sent(pair):
    decoder, prefiller = pair
    expected = decoder.text(LONG)
    decoder.text(long_prompt(8), cache_salt="prefix", tokens=1)
    tokens = decoder.complete(LONG, 1)["usage"]["prompt_tokens"]
    with growth(decoder, "external_prefix_cache_hits_total", by=tokens - 1 - 64):
        assert decoder.text(LONG, **prefiller.prefill(LONG, cache_salt="prefix")) == expected
    require_no_blocks(*pair)


def test_chat_streaming_and_several_samples_pass_through_the_proxy(logs, pair):
    decoder, prefiller = pair
    chat = {"model": "model", "messages": [{"role": "user", "content": "Name a fruit."}], "temperature": 0}
    chat["max_completion_tokens"] = 5
    alone = json.loads(decoder.fetch("v1/chat/completions", chat | {"cache_salt": "alone"}))
    with pushing(logs, prefiller, decoder) as proxy:
        with growth(prefiller, "crossdock_pushed_bytes_total"):
            lines = proxy.fetch("v1/chat/completions", chat | {"stream": True}).split("\n\n")[:-2]
        deltas = [json.loads(line.removeprefix("data: "))["choices"][0]["delta"] for line in lines]
        assert (
            "".join(delta.get("content", "") for delta in deltas) == alone["choices"][0]["message"]["content"]
        )
        samples = proxy.complete(LONG, n=2, temperature=1, top_k=1)["choices"]
        assert [sample["text"] for sample in samples] == 2 * [decoder.text(LONG)]
    require_no_blocks(*pair)


def test_junk_fails_only_its_own_request_and_no_request_gets_another_cache(pair):
    decoder, prefiller = pair
    other = long_prompt(18, "cucumber")
    fields = prefiller.prefill(LONG)
    params = fields["kv_transfer_params"]
    forged = params["crossdock_prefiller"].replace("/1/", "/2/")
    for junk in {"crossdock_prefiller": forged}, {"crossdock_prefiller": None}, {"crossdock_id": [1]}:
        with pytest.raises(urllib.error.HTTPError, match="500"):
            decoder.text(LONG, **fields | {"kv_transfer_params": params | junk})
    assert "directory.key" in decoder.log.read_text()
    assert decoder.text(other, **fields) == decoder.text(other) != decoder.text(LONG)
    with growth(decoder, "crossdock_loaded_bytes_total"):
        assert decoder.text(LONG, **fields) == decoder.text(LONG)
    require_no_blocks(*pair)


@pytest.mark.parametrize("way", ["pulled", "pushed"])
def test_32_requests_at_once_of_which_some_are_aborted(logs, pair, way):
    decoder, prefiller = pair
    prompts = [f"{n} trucks. {long_prompt(n % 4)}" for n in range(32)]

    def ask(number):
        fields = prefiller.prefill(prompts[number]) if way == "pulled" else {}
        server = decoder if fields else proxy
        if number % 4:
            return server.text(prompts[number], **fields)
        connection = server.send("v1/completions", server.body(prompts[number], 500, stream=True, **fields))
        with contextlib.closing(connection):  # Half hang up at once, and half after their first token.
            if number % 8:
                connection.getresponse().readline()

    with ThreadPoolExecutor(32) as pool, pushing(logs, prefiller, decoder) as proxy:
        expected = list(pool.map(lambda n: decoder.text(prompts[n]) if n % 4 else None, range(32)))
        with growth(prefiller, f"crossdock_{way}_bytes_total"):
            assert list(pool.map(ask, range(32))) == expected
        require_no_blocks(*pair)


def test_one_rank_to_three_and_back(logs, pair):
    with servers.server(logs, f"{CHUNKED} --tensor-parallel-size=3") as wide:
        check_both_ways(logs, pair[0], wide.wait_until_ready(), [LONG])
        check_both_ways(logs, wide, pair[0], [LONG])


def test_a_frozen_or_dead_prefiller_costs_only_its_own_requests(pair):
    """This test kills a server, so it is the last that may use the pair."""
    prefiller, decoder = pair
    expected = decoder.text(LONG)
    assert decoder.text(LONG, **prefiller.prefill(LONG)) == expected
    offers = {number: prefiller.prefill(LONG) for number in (signal.SIGSTOP, signal.SIGKILL)}
    for number, fields in offers.items():
        prefiller.signal(number)
        with growth(decoder, "crossdock_failed_loads_total", by=1):
            assert decoder.text(LONG, **fields) == expected
    require_no_blocks(decoder)


@pytest.mark.parametrize(("kind", "ranks"), [("mamba", 2), ("window", 1)])
def test_a_hybrid_model(logs, tmp_path, kind, ranks):
    import random_models

    model = random_models.save(kind, tmp_path)
    options = f"{CHUNKED} --no-disable-hybrid-kv-cache-manager"
    with (
        servers.server(logs, f"{options} --tensor-parallel-size={ranks}", model) as one,
        servers.server(logs, options, model) as two,
    ):
        check_both_ways(logs, one.wait_until_ready(), two.wait_until_ready())
        check_both_ways(logs, two, one)
