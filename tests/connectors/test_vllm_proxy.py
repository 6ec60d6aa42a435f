"""The proxy, between a client and two small HTTP servers that answer as each test says."""

import asyncio
import contextlib
import json
import subprocess

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from cli.running import COMMAND
from crossdock.cli import app
from crossdock.connectors.vllm import _proxy
from crossdock.connectors.vllm._params import ID, PREFILLER
from typer.testing import CliRunner

PARAMS = "kv_transfer_params"


class Backend:
    """Each request waits until the test has taken it and answered."""

    def __init__(self):
        self.requests, self.healthy = asyncio.Queue(), True
        app = web.Application()
        app.add_routes([web.post("/v1/{path:.*}", self.handle), web.get("/health", self.health)])
        self.server = TestServer(app)

    async def handle(self, request):
        answer = asyncio.get_running_loop().create_future()
        self.requests.put_nowait((await request.json() | {"headers": request.headers}, answer))
        return await answer  # A closed connection cancels this.

    async def health(self, request):
        return web.Response(status=200 if self.healthy else 503)


class Rig:
    def __init__(self, client, prefiller, decoder):
        self.client, self.prefiller, self.decoder = client, prefiller, decoder
        self.has_pulled = False

    def ask(self, **body):
        request = self.client.post("/v1/completions", json=body, headers={"Authorization": "Bearer b"})
        return asyncio.ensure_future(request)

    async def pull(self, **body):
        """Takes a request through the two servers in turn, and returns what they got."""
        reply = self.ask(**body)
        prefill, answer = await self.prefiller.requests.get()
        answer.set_result(web.json_response({PARAMS: {PREFILLER: "here", ID: "first"}}))
        decode, answer = await self.decoder.requests.get()
        answer.set_result(web.Response(text="words"))
        assert await (await reply).text() == "words"
        self.has_pulled = True
        return prefill, decode

    async def push(self):
        """Returns once both servers have the request, and neither has answered."""
        if not self.has_pulled:
            await self.pull(prompt="first")
        return (
            self.ask(prompt="second"),
            await self.prefiller.requests.get(),
            await self.decoder.requests.get(),
        )


def with_rig(test):
    async def run():
        async with contextlib.AsyncExitStack() as stack:
            backends = Backend(), Backend()
            urls = [[str((await stack.enter_async_context(each.server)).make_url(""))] for each in backends]
            client = await stack.enter_async_context(TestClient(TestServer(_proxy.Proxy(*urls).app)))
            await test(Rig(client, *backends))

    return lambda: asyncio.run(run())


async def require_cancelled(answer):
    await asyncio.wait([answer])
    assert answer.cancelled()


@with_rig
async def test_a_prefill_is_of_one_token_and_carries_no_parameters_of_the_client(rig):
    body = {"prompt": "a", "max_tokens": 9, "n": 3, "stream": True, "min_tokens": 4}
    prefill, decode = await rig.pull(**body, kv_transfer_params={ID: "x"}, vllm_xargs={PARAMS: 1, "k": 2})
    for sent in prefill, decode:
        assert (sent.pop("headers")["Authorization"], sent.pop("vllm_xargs")) == ("Bearer b", {"k": 2})
    assert prefill == {"prompt": "a", "max_tokens": 1, PARAMS: {"do_remote_decode": True}}
    assert decode == body | {PARAMS: {PREFILLER: "here", ID: "first"}}


@with_rig
async def test_the_decoder_has_a_request_before_its_prefill_has_ended(rig):
    reply, (prefill, prefilled), (decode, decoded) = await rig.push()
    named = {PREFILLER: "here", ID: prefill[PARAMS][ID]}
    assert decode[PARAMS] == {"do_remote_prefill": True} | named
    prefilled.set_result(web.json_response({PARAMS: named}))
    decoded.set_result(web.Response(text="pushed"))
    assert await (await reply).text() == "pushed"
    for several in (
        {"prompt": ["a", "b"]},
        {"prompt_embeds": ["a", "b"]},
        {"prompt": [1], "prompt_embeds": "b"},
    ):
        prefill, _ = await rig.pull(**several)
        assert ID not in prefill[PARAMS]


@with_rig
async def test_a_request_that_was_not_pushed_goes_to_the_decoder_again(rig):
    for params in {PREFILLER: "here", ID: "another"}, None:
        reply, (_, prefilled), (_, early) = await rig.push()
        prefilled.set_result(web.json_response({PARAMS: params}))
        await require_cancelled(early)
        decode, decoded = await rig.decoder.requests.get()
        decoded.set_result(web.Response(text="again"))
        assert (decode[PARAMS], await (await reply).text()) == (params, "again")


@with_rig
async def test_a_prefillers_error_reaches_the_client_and_aborts_the_decoder(rig):
    reply, (_, prefilled), (_, decoded) = await rig.push()
    prefilled.set_result(web.Response(status=400, text="too long"))
    assert ((await reply).status, await reply.result().text()) == (400, "too long")
    await require_cancelled(decoded)


@with_rig
async def test_a_client_that_hangs_up_aborts_both_servers(rig):
    reply, (_, prefilled), (_, decoded) = await rig.push()
    reply.cancel()
    await require_cancelled(prefilled)
    await require_cancelled(decoded)


def test_a_prefiller_that_fails_its_health_check_fails_the_request(monkeypatch):
    @with_rig
    async def check(rig):
        await rig.pull(prompt="first")
        monkeypatch.setattr(_proxy, "HEALTH_SECONDS", 0.01)
        rig.prefiller.healthy = False
        assert (await rig.ask(prompt="second")).status == 502

    check()


@with_rig
async def test_a_reply_that_is_cut_short_does_not_look_whole(rig):
    async def broken():
        yield b"data: one"
        raise ConnectionResetError

    reply, (prefill, prefilled), (_, decoded) = await rig.push()
    prefilled.set_result(web.json_response({PARAMS: prefill[PARAMS]}))
    decoded.set_result(web.Response(body=broken()))
    with pytest.raises(aiohttp.ClientError):
        await (await reply).read()


@with_rig
async def test_junk_and_other_routes_reach_no_server(rig):
    for data in b"\xff", b"{", json.dumps([1]):
        assert (await rig.client.post("/v1/chat/completions", data=data)).status == 400
    assert (await rig.client.post("/sleep")).status == 404
    assert (await rig.client.get("/health")).status == 200
    assert rig.prefiller.requests.empty()


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/"])
def test_a_url_may_end_as_an_openai_clients_does(path):
    assert _proxy._root_of(f"http://[::1]:8100{path}") == "http://[::1]:8100"


@pytest.mark.parametrize("url", ["127.0.0.1:1", "http://", "http://127.0.0.1:1,http://127.0.0.1:2"])
def test_a_bad_url_is_refused_before_the_command_listens(url):
    options = ["--listen=127.0.0.1:0", f"--prefill={url}", "--decode=http://127.0.0.1:2"]
    result = CliRunner().invoke(app, ["vllm", "proxy", *options])
    assert (result.stdout, f"not {url!r}" in str(result.exception)) == ("", True)


def test_the_command_says_where_it_listens():
    options = [
        "--listen=127.0.0.1:0",
        "--prefill=http://127.0.0.1:1",
        "--decode=http://127.0.0.1:2",
        "--json",
    ]
    with subprocess.Popen([*COMMAND, "vllm", "proxy", *options], stdout=subprocess.PIPE) as proxy:
        try:
            assert json.loads(proxy.stdout.readline())["listening"].startswith("http://127.0.0.1:")
        finally:
            proxy.kill()
