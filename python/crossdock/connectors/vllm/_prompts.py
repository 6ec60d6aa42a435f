"""What the connector reads from a vLLM request's prompt, and how it shortens one. It imports no vLLM."""

import hashlib
import sys
from typing import Any

import msgspec


def digest(request: Any, tokens: int) -> bytes:
    """Covers all that the prompt's cache depends on, and how many of its tokens are handed off."""
    media = [
        (item.identifier, item.mm_position.offset, item.mm_position.length) for item in request.mm_features
    ]
    adapter = request.lora_request and request.lora_request.lora_name
    ids = list(request.prompt_token_ids or ())  # vLLM 0.36 keeps them in a class of its own.
    facts = tokens, ids, request.prompt_is_token_ids, media, adapter, request.cache_salt
    hasher = hashlib.sha256(msgspec.msgpack.encode(facts))
    if (embeddings := request.prompt_embeds) is not None:
        hasher.update(embeddings.contiguous().view(sys.modules["torch"].uint8).numpy().tobytes())
    return hasher.digest()


def tokens_to_hand_off(request: Any, left_out: int) -> int:
    """The decoder computes the last token itself, to sample from it.

    `left_out` is the number of tokens at the prompt's end that the prefiller must not compute.
    """
    # vLLM loads nothing for a request that wants its prompt's log-probabilities.
    if hasattr(request, "skip_reading_external_kv"):
        skips = request.skip_reading_external_kv
    else:
        skips = request.skip_reading_prefix_cache
    if skips or request.resumable:
        return 0
    tokens: int = max(0, request.num_prompt_tokens - max(1, left_out))
    if left_out:  # Only plain tokens can be cut from a prompt.
        ends = [item.mm_position.offset + item.mm_position.length for item in request.mm_features]
        if request.prompt_embeds is not None or max(ends, default=0) > tokens:
            return 0
    return tokens


def shorten(request: Any, tokens: int) -> None:
    """Cuts the prompt of a request that has not been scheduled yet."""
    del request.prompt_token_ids[tokens:]
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens = tokens
    request.block_hashes.clear()
    request.update_block_hashes()
