"""A causal language model, with its KV cache as a dict of tensors shaped [tokens, heads, width]."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import crossdock

Cache = dict[str, torch.Tensor]

# Large weights make every token depend on the cache, so that a wrong byte shows.
TOY_CONFIG: dict[str, Any] = {
    "vocab_size": 256,
    "hidden_size": 192,
    "intermediate_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "initializer_range": 0.2,
}


@dataclass(frozen=True)
class Recipe:
    """Gives the same weights in every process. With no name, it is a toy whose tokens are bytes."""

    name: str | None
    random_weights: bool
    device: str


def default_device() -> str:
    usable = any(row["name"] == "cuda_ipc" and row["usable"] for row in crossdock.info()["backends"])
    return "cuda:0" if usable and torch.cuda.is_available() else "cpu"


class Model:
    def __init__(self, recipe: Recipe) -> None:
        if recipe.device != "cpu" and not (recipe.device.startswith("cuda") and torch.cuda.is_available()):
            raise ValueError(f"torch {torch.__version__} can't use the device {recipe.device!r} here")
        library: Any = transformers
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        torch.manual_seed(0)
        self.device = recipe.device
        self._tokenizer = library.AutoTokenizer.from_pretrained(recipe.name) if recipe.name else None
        if recipe.random_weights:
            config = (
                library.AutoConfig.from_pretrained(recipe.name)
                if recipe.name
                else library.LlamaConfig(**TOY_CONFIG)
            )
            network = library.AutoModelForCausalLM.from_config(config)
        else:
            network = library.AutoModelForCausalLM.from_pretrained(
                recipe.name, dtype=torch.float32 if self.device == "cpu" else "auto"
            )
        self._network = network.to(self.device).eval()
        # transformers has renamed it.
        renamed = "cache" in inspect.signature(network.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"

    def encode(self, prompt: str) -> list[int]:
        if self._tokenizer is None:
            return list(prompt.encode(errors="surrogateescape"))
        if not self._tokenizer.chat_template:
            return list(self._tokenizer.encode(prompt))
        chat = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
        return list(self._tokenizer.encode(chat, add_special_tokens=False))

    def text_of(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return bytes(tokens).decode("latin-1")
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    @torch.inference_mode()
    def _next_token(self, tokens: list[int], past: Any) -> int:
        ids = torch.tensor([tokens], device=self.device)
        logits = self._network(ids, use_cache=True, **{self._cache_argument: past}).logits
        return int(logits[0, -1].argmax())

    def _generate(self, past: Any, first: int, most: int) -> list[int]:
        tokens = [first]
        while len(tokens) < most and not (self._tokenizer and tokens[-1] == self._tokenizer.eos_token_id):
            tokens.append(self._next_token(tokens[-1:], past))
        return tokens

    def generate_alone(self, prompt: list[int], most: int) -> list[int]:
        past = transformers.DynamicCache()
        return self._generate(past, self._next_token(prompt, past), most)

    def prefill(self, prompt: list[int]) -> tuple[Cache, int]:
        """Returns the cache and the first token."""
        past: Any = transformers.DynamicCache()
        first = self._next_token(prompt, past)
        cache = {}
        for index, layer in enumerate(past.layers):
            if getattr(layer, "keys", None) is None:
                raise ValueError("the demo takes models whose every layer has keys and values")
            cache[f"{index}.keys"], cache[f"{index}.values"] = (
                part[0].transpose(0, 1) for part in (layer.keys, layer.values)
            )
        return cache, first

    def decode(self, cache: Cache, first: int, most: int) -> list[int]:
        past = transformers.DynamicCache()
        for index in range(len(cache) // 2):
            keys, values = (cache[f"{index}.{part}"].transpose(0, 1)[None] for part in ("keys", "values"))
            past.update(keys, values, index)
        return self._generate(past, first, most)
