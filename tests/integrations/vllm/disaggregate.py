"""An unmodified vLLM prefills in one server and decodes in another, through the NIXL plugin.

`make test-vllm` runs this program. Its argument is the Python interpreter that has vLLM.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

from benchmarks.isolation import isolate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOWNLOAD = f"""
from huggingface_hub import snapshot_download
snapshot_download({MODEL!r}, allow_patterns=["*.json", "*.txt", "*.safetensors"])
"""
# The answer is at the start, so a decoder that lacks the first blocks can't give it.
LONG_PROMPT = "The vault's code word is tangerine. " + " ".join(
    f"Truck {n} left dock {n * 5 % 23}." for n in range(40)
)
PROMPTS = ["Water boils at a temperature of", f"{LONG_PROMPT} The vault's code word is"]
MAX_FAILURE_SECONDS = 15


class Server:
    def __init__(self, python, role, port, logs):
        self.port, self.log = port, Path(logs, f"{role}.log")
        transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        transfer["kv_connector_extra_config"] = {"backends": ["CROSSDOCK"]}
        options = f"""--host=127.0.0.1 --port={port} --dtype=float32 --enforce-eager
            --max-model-len=1024 --max-num-seqs=2 --max-num-batched-tokens=1024
            --gpu-memory-utilization=0.15 --no-enable-prefix-caching""".split()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [
                    python,
                    "-m",
                    "vllm.entrypoints.cli.main",
                    "serve",
                    MODEL,
                    *options,
                    f"--kv-transfer-config={json.dumps(transfer)}",
                ],
                env=os.environ | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 1000)},
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=logs,
                start_new_session=True,
            )

    def fetch(self, path, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/{path}", data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=60
        ) as response:
            return response.read().decode()

    def wait_until_ready(self):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                return self.fetch("health")
            time.sleep(1)
        raise SystemExit(f"a server didn't start:\n{self.log.read_text()[-4000:]}")

    def complete(self, prompt, tokens=12, **more):
        body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0, **more}
        return json.loads(self.fetch("v1/completions", body))

    def text(self, prompt, **more):
        return self.complete(prompt, **more)["choices"][0]["text"]

    def prefill(self, prompt):
        return self.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True})["kv_transfer_params"]

    def transferred_tokens(self):
        return float(
            re.search(r"^vllm:external_prefix_cache_hits_total\S* (\S+)", self.fetch("metrics"), re.M)[1]
        )

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def check_texts(prefiller, decoder):
    for prompt in PROMPTS:
        before, expected = decoder.transferred_tokens(), prefiller.text(prompt)
        text = decoder.text(prompt, kv_transfer_params=prefiller.prefill(prompt))
        hits = decoder.transferred_tokens() - before
        print(f"{hits:.0f} tokens came from the prefiller, and the decoder wrote {text!r}", flush=True)
        assert text == expected, f"the prefiller alone wrote {expected!r}"
        assert hits > 0


def check_failures(prefiller, decoder):
    prompts = {number: f"{number.name}. {LONG_PROMPT}" for number in (signal.SIGSTOP, signal.SIGKILL)}
    transfer_params = {number: prefiller.prefill(prompt) for number, prompt in prompts.items()}
    expected = decoder.text(PROMPTS[0])
    for number, prompt in prompts.items():
        prefiller.signal(number)
        time.sleep(1)
        began = time.monotonic()
        try:
            outcome = repr(decoder.text(prompt, kv_transfer_params=transfer_params[number]))
        except urllib.error.HTTPError as error:
            outcome = f"status {error.code}"
        seconds = time.monotonic() - began
        print(f"after {number.name}, the request ended in {seconds:.1f} s with {outcome}", flush=True)
        assert seconds < MAX_FAILURE_SECONDS
        assert decoder.text(PROMPTS[0]) == expected
    lines = re.findall(r"crossdock: .*", decoder.log.read_text())
    print(*lines, sep="\n")
    assert any("no progress" in line for line in lines)


def main(python):
    subprocess.run([python, "-c", DOWNLOAD], check=True)
    plugins = subprocess.check_output([sys.executable, "-m", "crossdock", "nixl", "path"], text=True).strip()
    isolate()
    os.environ.update(NIXL_PLUGIN_DIR=plugins, HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1", OMP_NUM_THREADS="1")
    os.environ.update(VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as running:
        servers = []
        for role, port in (("kv_producer", 8001), ("kv_consumer", 8002)):
            servers.append(Server(python, role, port, logs))
            running.callback(servers[-1].signal, signal.SIGKILL)
        try:
            for server in servers:
                server.wait_until_ready()
            check_texts(*servers)
            check_failures(*servers)
        except Exception:
            print(*(server.log.read_text()[-3000:] for server in servers), sep="\n", file=sys.stderr)
            raise


if __name__ == "__main__":
    main(sys.argv[1])
