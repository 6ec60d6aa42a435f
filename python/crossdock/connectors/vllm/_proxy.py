"""A proxy that sends each request to its decoder and to its prefiller at once, so that the cache is pushed.

It needs no key. A prefiller's reply says how decoders reach it, so each prefiller's first request is pulled.
"""

import asyncio
import contextlib
import itertools
import logging
import re
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web

from crossdock.connectors.vllm._params import ID, PREFILLER, new_token

log = logging.getLogger(__package__)

HEALTH_SECONDS = 10.0  # How often a server that owes a reply is asked whether it is alive, and how patiently.
_PARAMS = "kv_transfer_params"
_FORWARDED_HEADERS = "Authorization", "X-Request-Id"
_MAX_BODY_BYTES = 1 << 28
_KEEP_ALIVE_SECONDS = 2  # vLLM closes a connection after 5 idle seconds, and a request must not race that.
# A prefill makes one token of one sample, whatever the client has asked of the decoder.
_NOT_FOR_PREFILL = "stream", "stream_options", "n", "best_of", "min_tokens", "max_completion_tokens"


@dataclass
class _Server:
    url: str
    signed_address: str | None = None  # Of a prefiller, from its last reply.


class _Call:
    """One request to a server. Closing it makes vLLM abort the request."""

    def __init__(
        self, session: aiohttp.ClientSession, server: _Server, request: web.Request, body: Any
    ) -> None:
        self._session = session
        self._server = server
        headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
        self.task = asyncio.ensure_future(
            session.request(request.method, server.url + request.path, json=body, headers=headers)
        )

    async def response(self) -> aiohttp.ClientResponse:
        """A reply may take any time, so only the server's health shows whether it is frozen."""
        while not (await asyncio.wait([self.task], timeout=HEALTH_SECONDS))[0]:
            try:
                timeout = aiohttp.ClientTimeout(HEALTH_SECONDS)
                async with self._session.get(f"{self._server.url}/health", timeout=timeout) as health:
                    health.raise_for_status()
            except (aiohttp.ClientError, asyncio.TimeoutError):
                if not self.task.done():
                    raise
        return self.task.result()

    def close(self) -> None:
        """A response that has been read to its end has already given its connection back for reuse."""
        if not self.task.cancel() and not self.task.cancelled() and not self.task.exception():
            self.task.result().close()


class Proxy:
    def __init__(self, prefillers: list[str], decoders: list[str]) -> None:
        if not prefillers or not decoders:
            raise ValueError("the proxy needs at least one prefill server and one decode server")
        self._prefillers = itertools.cycle([_Server(_root_of(url)) for url in prefillers])
        self._decoders = itertools.cycle([_Server(_root_of(url)) for url in decoders])
        self.app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[_report_servers])
        self.app.cleanup_ctx.append(self._open_session)
        self.app.add_routes(
            web.post(path, self._complete) for path in ("/v1/completions", "/v1/chat/completions")
        )
        self.app.add_routes(web.get(path, self._forward) for path in ("/v1/models", "/health"))

    def serve(self, listener: socket.socket) -> None:
        """Serves until the process gets SIGINT or SIGTERM."""
        # With `handler_cancellation`, a client that hangs up aborts its request on both servers.
        web.run_app(self.app, sock=listener, backlog=socket.SOMAXCONN, handler_cancellation=True, print=None)

    async def _open_session(self, app: web.Application) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        timeout = aiohttp.ClientTimeout(sock_connect=HEALTH_SECONDS)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session:
            yield

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        with self._call(next(self._decoders), request, None) as call:
            return await _relay(request, await call.response())

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        try:
            body = await request.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            return _error(400, "the body must be a JSON object")
        for holder in body, body.get("vllm_xargs"):
            if isinstance(holder, dict):
                holder.pop(_PARAMS, None)
        prefiller, decoder = next(self._prefillers), next(self._decoders)
        with contextlib.ExitStack() as decoding:
            named, decode = {}, None
            if prefiller.signed_address and _has_one_prompt(body):
                named = {PREFILLER: prefiller.signed_address, ID: new_token()}
                params = {"do_remote_prefill": True, **named}
                decode = decoding.enter_context(self._call(decoder, request, body | {_PARAMS: params}))
            with self._call(prefiller, request, _prefill_body(body, named)) as prefill:
                response = await prefill.response()
                if response.status != 200:
                    return await _relay(request, response)
                reply = (await response.json()).get(_PARAMS) or {}
            prefiller.signed_address = reply.get(PREFILLER, prefiller.signed_address)
            if decode is None or any(reply.get(key) != value for key, value in named.items()):
                # Nothing was pushed, as when the prefiller has restarted or has pre-empted the request.
                decoding.close()
                decode = decoding.enter_context(self._call(decoder, request, body | {_PARAMS: reply or None}))
            return await _relay(request, await decode.response())

    def _call(self, server: _Server, request: web.Request, body: Any) -> contextlib.closing[_Call]:
        return contextlib.closing(_Call(self._session, server, request, body))


def _root_of(url: str) -> str:
    """Also takes the base URL of OpenAI's clients, whose /v1 each request's path would repeat."""
    if not re.fullmatch(r"https?://[^\s,/]+(/[^\s,]*)?", url, re.IGNORECASE):
        raise ValueError(f"expected the URL of one server, as in http://HOST:PORT, not {url!r}")
    return url.rstrip("/").removesuffix("/v1")


def _has_one_prompt(body: dict[str, Any]) -> bool:
    count = 0
    for prompts in filter(None, (body.get("prompt"), body.get("prompt_embeds"))):
        count += len(prompts) if isinstance(prompts, list) and not isinstance(prompts[0], int) else 1
    return count < 2


def _prefill_body(body: dict[str, Any], named: dict[str, str]) -> dict[str, Any]:
    kept = {key: value for key, value in body.items() if key not in _NOT_FOR_PREFILL}
    return kept | {"max_tokens": 1, _PARAMS: {"do_remote_decode": True, **named}}


async def _relay(request: web.Request, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
    headers = {name: upstream.headers[name] for name in ("Content-Type",) if name in upstream.headers}
    response = web.StreamResponse(status=upstream.status, headers=headers)
    await response.prepare(request)
    try:
        async for data in upstream.content.iter_any():
            await response.write(data)
    except (aiohttp.ClientError, ConnectionError):
        if request.transport is not None:  # The client must not take what it has for the whole reply.
            request.transport.abort()
    return response


@web.middleware
async def _report_servers(request: web.Request, handler: Any) -> Any:
    try:
        return await handler(request)
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        log.warning("a server has failed or is frozen: %s", str(error) or type(error).__name__)
        return _error(502, "a vLLM server behind the proxy has failed or is frozen")


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
