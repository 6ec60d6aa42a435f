"""Real vLLM servers on the CPU, and the proxy. They need a network namespace of their own."""

import contextlib
import http.client
import itertools
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = {
    **dict.fromkeys(["HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "OMP_NUM_THREADS"], "1"),
    **dict.fromkeys(["VLLM_HOST_IP", "VLLM_NIXL_SIDE_CHANNEL_HOST"], "127.0.0.1"),
    "VLLM_TARGET_DEVICE": "cpu",
    "TORCHDYNAMO_DISABLE": "1",  # Even an eager server compiles a few functions, which is slow.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # A server with one rank then runs it in the engine's process.
}
OPTIONS = f"""--dtype=float32 --enforce-eager --max-model-len=1024 --served-model-name=model
    --kv-cache-memory-bytes={400 << 20} --gpu-memory-utilization=0.05"""
_DOWNLOAD = f"""
from huggingface_hub import snapshot_download
snapshot_download({MODEL!r}, allow_patterns=["*.json", "*.txt", "*.safetensors"])
"""
_ports = itertools.count(8001)


def download_model(python):
    subprocess.run([python, "-c", _DOWNLOAD], check=True)


def long_prompt(trucks, word="tangerine"):
    """The answer is at the start, so a decoder that lacks the first blocks can't give it."""
    middle = " ".join(f"Truck {n} left dock {n * 5 % 23}." for n in range(trucks))
    return f"The vault's code word is {word}. {middle} The vault's code word is"


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.2)


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def open(self, path, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/{path}", data, {"Content-Type": "application/json"})
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600)

    def send(self, path, body):
        """Returns the connection without waiting for the reply."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        connection.request("POST", f"/{path}", json.dumps(body), {"Content-Type": "application/json"})
        return connection

    def fetch(self, path, body=None):
        with self.open(path, body) as response:
            return response.read().decode()

    def body(self, prompt, tokens, **more):
        """Each request has a salt of its own, so that no prefix cache hides a hand-off."""
        fields = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        return fields | {"cache_salt": secrets.token_hex(8)} | more

    def complete(self, prompt, tokens=6, **more):
        return json.loads(self.fetch("v1/completions", self.body(prompt, tokens, **more)))

    def text(self, prompt, **more):
        return self.complete(prompt, **more)["choices"][0]["text"]

    def prefill(self, prompt, **more):
        """Does what vLLM's usual proxy does first, and returns the fields that it gives the decoder."""
        asked = {"do_remote_decode": True, "do_remote_prefill": False, "remote_block_ids": None}
        fields = {"cache_salt": secrets.token_hex(8)} | more
        reply = self.complete(prompt, 1, kv_transfer_params=asked, **fields)
        return fields | {"kv_transfer_params": reply["kv_transfer_params"]}

    def metric(self, name):
        return sum(map(float, re.findall(rf"^vllm:{name}(?:{{.*}})? (\S+)", self.fetch("metrics"), re.M)))


class Process(Client):
    def __init__(self, logs, command, environment=()):
        """`command` makes the command line from the port."""
        super().__init__(next(_ports))
        self.log = Path(logs, f"{self.port}.log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command(self.port),
                env=os.environ | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.port + 1000)} | dict(environment),
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=logs,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, f"a server didn't start:\n{self.log.read_text()[-6000:]}"
            with contextlib.suppress(OSError):
                return self.fetch("health") is not None

        wait_for(is_ready, f"the server whose log is {self.log}", 1200)
        return self

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def server(logs, options="", model=MODEL, python=sys.executable, environment=(), **transfer):
    transfer = {"kv_connector": "CrossdockConnector", "kv_role": "kv_both"} | transfer
    serve = [python, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--host=127.0.0.1"]
    serve += [*OPTIONS.split(), *options.split(), f"--kv-transfer-config={json.dumps(transfer)}"]
    return Process(logs, lambda port: [*serve, f"--port={port}"], environment)


def proxy(logs, prefiller, decoder):
    command = f"-m crossdock vllm proxy --prefill {prefiller.url} --decode {decoder.url}".split()
    return Process(logs, lambda port: [sys.executable, *command, f"--listen=127.0.0.1:{port}"])
