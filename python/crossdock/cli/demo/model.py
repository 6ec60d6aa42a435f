"""The unsharded language model. This module takes seconds to import, so only rank 0 of a side does."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
import transformers.models.llama.modeling_llama  # This slow import would otherwise be repeated in each rank.

from crossdock.cli.demo.config import ModelSpec
from crossdock.cli.demo.paged_cache import CacheShape, Layer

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


class _ObservedCache(transformers.DynamicCache):
    """Calls `on_layer` with each layer's keys and values, as soon as the forward pass has made them."""

    def __init__(self, on_layer: Callable[[int, Layer], object]) -> None:
        super().__init__()
        self._on_layer = on_layer

    def update(self, keys: Any, values: Any, layer_idx: int, *more: Any, **options: Any) -> Any:  # type: ignore[override]
        self._on_layer(layer_idx, [keys[0], values[0]])
        return super().update(keys, values, layer_idx, *more, **options)


class Model:
    def __init__(self, spec: ModelSpec) -> None:
        library: Any = transformers
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        torch.manual_seed(0)
        self._device = spec.device
        self._tokenizer = library.AutoTokenizer.from_pretrained(spec.name) if spec.name else None
        if spec.random_weights:
            config = (
                library.AutoConfig.from_pretrained(spec.name)
                if spec.name
                else library.LlamaConfig(**TOY_CONFIG)
            )
            network = library.AutoModelForCausalLM.from_config(config)
        else:
            network = library.AutoModelForCausalLM.from_pretrained(
                spec.name, dtype=torch.float32 if self._device == "cpu" else "auto"
            )
        self._network = network.to(self._device).eval()
        # The name of the cache argument depends on the version of transformers.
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
        ids = torch.tensor([tokens], device=self._device)
        logits = self._network(ids, use_cache=True, **{self._cache_argument: past}).logits
        return int(logits[0, -1].argmax())

    def _generate(self, past: Any, first: int, max_tokens: int) -> list[int]:
        tokens = [first]
        while len(tokens) < max_tokens and not (
            self._tokenizer and tokens[-1] == self._tokenizer.eos_token_id
        ):
            tokens.append(self._next_token(tokens[-1:], past))
        return tokens

    def generate_reference(self, prompt: list[int], max_tokens: int) -> tuple[list[int], CacheShape]:
        """Prefills and decodes in this process. Returns the tokens, and the shape of the prompt's cache."""
        layers: dict[int, Layer] = {}
        past = _ObservedCache(layers.setdefault)
        first = self._next_token(prompt, past)
        if not layers or sorted(layers) != list(range(len(past.layers))):
            raise ValueError("the demo takes models whose every layer has keys and values")
        return self._generate(past, first, max_tokens), CacheShape.of(list(layers.values()))

    def prefill(self, prompt: list[int], on_layer: Callable[[int, Layer], object]) -> int:
        """Returns the first token."""
        return self._next_token(prompt, _ObservedCache(on_layer))

    def decode(self, layers: list[Layer], first: int, max_tokens: int) -> list[int]:
        past = transformers.DynamicCache()
        for index, layer in enumerate(layers):
            keys, values = (plane[None].to(self._device) for plane in layer)
            past.update(keys, values, index)
        return self._generate(past, first, max_tokens)
