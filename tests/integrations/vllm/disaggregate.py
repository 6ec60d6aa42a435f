"""An unmodified vLLM prefills in one server and decodes in another, through the NIXL plugin.

`make test-vllm` runs this program. Its argument is the Python interpreter that has vLLM.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
from pathlib import Path

import servers

sys.path.insert(0, str(Path(__file__).parents[3]))

from benchmarks.isolation import isolate

LONG_PROMPT = servers.long_prompt(40)
PROMPTS = ["Water boils at a temperature of", LONG_PROMPT]
MAX_FAILURE_SECONDS = 15
OPTIONS = "--max-num-seqs=2 --max-num-batched-tokens=1024 --no-enable-prefix-caching"
CONNECTOR = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
CONNECTOR["kv_connector_extra_config"] = {"backends": ["CROSSDOCK"]}


def check_texts(prefiller, decoder):
    for prompt in PROMPTS:
        before, expected = decoder.metric("external_prefix_cache_hits_total"), prefiller.text(prompt)
        text = decoder.text(prompt, **prefiller.prefill(prompt))
        hits = decoder.metric("external_prefix_cache_hits_total") - before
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
            outcome = repr(decoder.text(prompt, **transfer_params[number]))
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
    servers.download_model(python)
    plugins = subprocess.check_output([sys.executable, "-m", "crossdock", "nixl", "path"], text=True).strip()
    isolate()
    os.environ.update(servers.ENVIRONMENT, NIXL_PLUGIN_DIR=plugins)
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as running:
        pair = [
            running.enter_context(servers.server(logs, OPTIONS, python=python, kv_role=role, **CONNECTOR))
            for role in ("kv_producer", "kv_consumer")
        ]
        try:
            check_texts(*(server.wait_until_ready() for server in pair))
            check_failures(*pair)
        except Exception:
            print(*(server.log.read_text()[-3000:] for server in pair), sep="\n", file=sys.stderr)
            raise


if __name__ == "__main__":
    main(sys.argv[1])
