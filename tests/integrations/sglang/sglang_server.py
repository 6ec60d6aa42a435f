"""A real SGLang server on the CPU. It needs a network namespace of its own."""

import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

from servers import Process

ADMIN_KEY = "key-of-this-test"
OPTIONS = f"""--host=127.0.0.1 --device=cpu --dtype=float32 --attention-backend=torch_native
    --disable-overlap-schedule --disable-decode-cuda-graph --disable-prefill-cuda-graph --skip-server-warmup
    --skip-tokenizer-init --context-length=1024 --max-total-tokens=4096 --max-running-requests=8
    --grammar-backend=none --admin-api-key={ADMIN_KEY}"""
ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
}


class Server(Process):
    def __init__(self, logs, model, options="", environment=()):
        command = [sys.executable, str(Path(__file__).with_name("launch.py")), f"--model-path={model}"]
        command += [*OPTIONS.split(), *options.split()]
        super().__init__(logs, lambda port: [*command, f"--port={port}"], ENVIRONMENT | dict(environment))

    def post(self, path, key=ADMIN_KEY, **body):
        """Raises RuntimeError with the server's answer, unless that is a success."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        request = urllib.request.Request(f"{self.url}/{path}", json.dumps(body).encode(), headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, timeout=600
            ) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"{error.code}: {error.read().decode()}") from None

    def tokens(self, prompt, count, **more):
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        return self.post("generate", input_ids=prompt, sampling_params=sampling, **more)["output_ids"]
