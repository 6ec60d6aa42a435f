"""vLLM's expert parallelism on two CPU ranks, over `crossdock.deep_ep`, gives the output of one rank."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import random_models
import servers
import torch
import transformers

pytestmark = pytest.mark.timeout(1800)

PROMPTS = ["Water boils at a temperature of", "One, two,", servers.long_prompt(8), servers.long_prompt(3)]


def save_model(folder):
    config = transformers.Qwen3MoeConfig(
        **random_models.COMMON | {"num_hidden_layers": 2, "hidden_size": 256},
        head_dim=64,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        norm_topk_prob=True,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(servers.MODEL).save_pretrained(folder)
    return folder


def plugin_environment(folder):
    record = folder / "experts_plugin-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: experts_plugin\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[vllm.general_plugins]\nexperts = experts_plugin:register\n")
    return {
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(folder), str(Path(__file__).parent)])
    }


def serve(logs, model, options="", environment=()):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), "--host=127.0.0.1"]
    command += [*servers.OPTIONS.split(), "--dtype=bfloat16", *options.split()]
    return servers.Process(logs, lambda port: [*command, f"--port={port}"], environment)


def test_two_ranks_that_split_the_experts_give_the_output_of_one(tmp_path):
    model, plugin = save_model(tmp_path / "model"), plugin_environment(tmp_path / "plugin")
    options = "-dp 2 -ep --all2all-backend=deepep_high_throughput --api-server-count=1"
    with serve(tmp_path, model) as alone, serve(tmp_path, model, options, plugin) as split:

        def outputs(server, at_once):
            def output(prompt):
                scores = server.complete(prompt, 8, echo=True, logprobs=0, ignore_eos=True)["choices"][0][
                    "logprobs"
                ]
                return scores["tokens"], torch.tensor(scores["token_logprobs"][1:])

            with ThreadPoolExecutor(at_once) as threads:
                return list(threads.map(output, PROMPTS))

        expected = outputs(alone.wait_until_ready(), 1)
        # With one request at a time, the other rank has no tokens of its own.
        for at_once in (1, len(PROMPTS)):
            for (tokens, scores), (right_tokens, right_scores) in zip(
                outputs(split.wait_until_ready(), at_once), expected, strict=True
            ):
                assert tokens == right_tokens
                # Each rank rounds its own sum to bf16.
                assert (scores - right_scores).abs().mean() < 0.05
    assert set(re.findall(r"experts from (\d) got [1-9]", split.log.read_text())) == {"0", "4"}
