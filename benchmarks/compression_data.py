"""Real bf16 values for `benchmarks.compression`: the weights of SmolLM2-135M, and a KV cache of it."""

from pathlib import Path
from typing import Any

PROMPT = Path(__file__).parents[1] / "docs/architecture.md"
TOKENS = 1024


def real_values(folder: Path) -> dict[str, Path]:
    """Returns a file for each, which is made if it is missing."""
    files = {"weights": folder / "weights.bf16", "KV cache": folder / "cache.bf16"}
    if all(path.exists() for path in files.values()):
        return files
    import torch
    import transformers

    from benchmarks.weights_model import MODEL

    library: Any = transformers
    model = library.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    ids = library.AutoTokenizer.from_pretrained(MODEL)(PROMPT.read_text(), return_tensors="pt").input_ids
    layers = model.model(ids[:, :TOKENS], use_cache=True).past_key_values.layers
    # Each layer's keys and values lie token by token, as in vLLM's blocks.
    cache = [part[0].transpose(0, 1) for layer in layers for part in (layer.keys, layer.values)]
    folder.mkdir(parents=True, exist_ok=True)
    for path, tensors in zip(files.values(), (model.parameters(), cache), strict=True):
        values = torch.cat([tensor.bfloat16().reshape(-1) for tensor in tensors])
        values.view(torch.int16).numpy().tofile(path)
    return files
