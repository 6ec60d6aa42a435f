"""What travels in a request's `kv_transfer_params`, which clients can read and forge.

The parameters hold no secret. A decoder contacts only an address that was signed with the servers' key. The
name of a hand-off is derived from that key and from the prompt, so a request can name only its own cache.
"""

import hashlib
import hmac
import re
import secrets
from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec

PREFILLER, ID, RECEIPT = "crossdock_prefiller", "crossdock_id", "crossdock_receipt"

_TOKEN = re.compile(r"[0-9a-f]{32}")
_SIGNED = re.compile(r"([!-.0-~]{1,300})/([0-9a-f]{32})/([1-9][0-9]{0,3})/([0-9a-f]{32})")


class Prefiller(NamedTuple):
    """One run of one prefill engine."""

    directory: str  # The address at which the engine serves its ranks' manifests.
    instance: str
    ranks: int


class StartNames(NamedTuple):
    """The names of two empty hand-offs, which tell a decoder that the prefill of a pushed request has begun.

    If only the second comes, the two servers have made different prompts of the request.
    """

    of_prompt: str
    of_id: str


def new_token() -> str:
    return secrets.token_hex(16)


def is_token(value: Any) -> bool:
    return isinstance(value, str) and bool(_TOKEN.fullmatch(value))


class Signer:
    def __init__(self, key: str) -> None:
        self._key = hmac.digest(bytes.fromhex(key), b"crossdock.connectors.vllm", "sha256")

    def sign(self, prefiller: Prefiller) -> str:
        return "/".join([*map(str, prefiller), self._code("prefiller", *prefiller)])

    def verify(self, signed: Any) -> Prefiller:
        """Raises ValueError unless `signed` came from `sign`. The error never quotes the client's text."""
        if not isinstance(signed, str) or not (fields := _SIGNED.fullmatch(signed)):
            raise ValueError(f"its kv_transfer_params have no valid {PREFILLER!r}")
        prefiller = Prefiller(fields[1], fields[2], int(fields[3]))
        if not hmac.compare_digest(self.sign(prefiller), signed):
            raise ValueError(
                "its prefiller has another key than this server, or its kv_transfer_params are forged. "
                "Copy ~/.crossdock/directory.key from one host to all others, or give each server a key_file"
            )
        return prefiller

    def name(self, prefiller: Prefiller, request: str, prompt: bytes) -> str:
        """The name of the hand-off of the request with this id, and with this digest of its prompt."""
        return self._code("name", prefiller.instance, request, prompt.hex())

    def start_names(self, prefiller: Prefiller, request: str, name: str) -> StartNames:
        return StartNames(self._code("start", name), self._code("any start", prefiller.instance, request))

    def receipt(self, name: str) -> str:
        """Shows a decoder that a hand-off of this name has been offered, without giving the name away."""
        return self._code("receipt", name)

    def _code(self, *fields: str | int) -> str:
        # OpenSSL's HMAC would release the GIL, and the engine's loop would then wait for another thread.
        return hashlib.blake2b(msgspec.msgpack.encode(fields), key=self._key, digest_size=16).hexdigest()


class RecentNames:
    """The last few thousand names that were used. A hand-off's name must not be used twice."""

    def __init__(self, limit: int = 1 << 14) -> None:
        self._names: OrderedDict[str, None] = OrderedDict()
        self._limit = limit

    def add(self, name: str) -> bool:
        """Returns whether the name is new."""
        if name in self._names:
            return False
        self._names[name] = None
        if len(self._names) > self._limit:
            self._names.popitem(last=False)
        return True
