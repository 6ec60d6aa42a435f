"""A trainer actor sends a model's weights to two inference actors, by crossdock.weights and the object store.

    python examples/ray_weights.py [--relay] [--toy] [--device cuda]

It needs `pip install '.[ray]' transformers`, and runs its cluster in a network namespace of its own.
"""

import argparse
import hashlib
import os
import secrets
import statistics
import sys
import tempfile
import time
from typing import Any

import crossdock
import network_namespace
import ray
import torch
from crossdock import weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build(folder: str | None, device: str, trained: bool) -> Any:
    if folder is None:
        toy = torch.nn.Sequential(
            torch.nn.Embedding(256, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 256)
        )
        toy[2].weight = toy[0].weight
        return toy.to(device)
    import transformers

    library: Any = transformers
    library.logging.disable_progress_bar()
    if trained:
        return library.AutoModelForCausalLM.from_pretrained(folder, dtype="auto").to(device)
    return library.AutoModelForCausalLM.from_config(library.AutoConfig.from_pretrained(folder)).to(device)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


class Worker:
    """The trainer, or an inference actor, which starts with random weights."""

    def __init__(self, folder: str | None, device: str, trained: bool) -> None:
        self.model = build(folder, device, trained)
        self.endpoint = crossdock.Endpoint()
        self.version = 0
        if trained:
            self.source = weights.Source(self.endpoint, self.model.state_dict())
        else:
            self.sink = weights.Sink(self.endpoint, self.model.state_dict())

    def train(self) -> None:
        """Stands in for an optimizer's step: every tensor changes."""
        for parameter in self.model.parameters():
            parameter.data.add_(torch.randn(parameter.shape[-1]).to(parameter), alpha=0.01)

    def publish(self) -> bytes:
        """Takes a snapshot, so training may go on while the readers fetch it. Returns the offer of it."""
        self.source.retire(self.version)
        self.version += 1
        return self.source.publish(self.version)

    def load(self, offer: bytes) -> None:
        """Reads the weights straight into the parameters of the same names."""
        self.sink.fetch([offer], in_place=True).wait()

    def start_relaying(self, *offers: bytes) -> bytes:
        """Starts to read the weights, and offers each bucket of them as soon as it has arrived."""
        self.update = self.sink.fetch(offers, in_place=True)
        return self.sink.offer()

    def finish_relaying(self) -> None:
        self.update.wait()

    def publish_to_store(self) -> list[Any]:
        """Puts numpy arrays, the store's best case: it maps arrays into readers, but pickles tensors."""
        arrays = {name: as_bytes(tensor).cpu().numpy() for name, tensor in self.model.named_parameters()}
        return [ray.put(arrays)]

    def load_from_store(self, references: list[Any]) -> None:
        for name, array in ray.get(references[0]).items():
            as_bytes(self.model.get_parameter(name)).copy_(torch.from_numpy(array))

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in self.model.state_dict().items():
            digest.update(name.encode())
            digest.update(as_bytes(tensor).cpu().numpy().data)
        return digest.hexdigest()

    def size(self) -> str:
        nbytes = sum(parameter.nbytes for parameter in self.model.parameters())
        return f"{len(self.model.state_dict())} tensors, {nbytes / 1e6:.1f} MB"

    def reads(self) -> str:
        stats = self.endpoint.stats()
        used = ", ".join(name for name, counts in stats["transports"].items() if counts["bytes_read"])
        return f"version {self.sink.version}, read over {used}"


def through_crossdock(trainer: Any, replicas: list[Any]) -> None:
    offer = trainer.publish.remote()
    ray.get([replica.load.remote(offer) for replica in replicas])


def relayed(trainer: Any, replicas: list[Any]) -> None:
    """Each replica reads from the one before it. If that one fails, the earlier offers take its place."""
    offers = [trainer.publish.remote()]
    for replica in replicas:
        offers.append(replica.start_relaying.remote(*offers))
    ray.get([*offers, *(replica.finish_relaying.remote() for replica in replicas)])


def through_store(trainer: Any, replicas: list[Any]) -> None:
    references = trainer.publish_to_store.remote()
    ray.get([replica.load_from_store.remote(references) for replica in replicas])


def compare(options: argparse.Namespace) -> None:
    actor: Any = ray.remote(num_gpus=0.25 * (options.device == "cuda"))(Worker)
    trainer, *replicas = (actor.remote(options.folder, options.device, rank == 0) for rank in range(3))
    print(f"{ray.get(trainer.size.remote())}, to {len(replicas)} inference actors")
    ours = ("crossdock, relayed", relayed) if options.relay else ("crossdock", through_crossdock)
    for label, send in (ours, ("object store", through_store)):
        seconds = []
        for _ in range(1 + options.steps):
            ray.get([trainer.train.remote(), *(replica.size.remote() for replica in replicas)])
            expected = ray.get(trainer.digest.remote())
            start = time.perf_counter()
            send(trainer, replicas)
            seconds.append(time.perf_counter() - start)
            if any(found != expected for found in ray.get([each.digest.remote() for each in replicas])):
                sys.exit(f"{label}: the weights that arrived are not the trainer's")
        first, rest = 1e3 * seconds[0], 1e3 * statistics.median(seconds[1:])
        print(f"{label}: {rest:.1f} ms a step ({first:.1f} ms at first), weights verified")
    for index, replica in enumerate(replicas):
        print(f"inference actor {index}: {ray.get(replica.reads.remote())}")


def download_arguments(options: argparse.Namespace) -> list[str]:
    """Downloads the model while there is a network, and returns the arguments that name its folder."""
    if options.toy or options.folder is not None:
        return []
    from huggingface_hub import snapshot_download

    return ["--folder", snapshot_download(MODEL, allow_patterns=["config.json", "*.safetensors"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--relay", action="store_true", help="the first inference actor passes the weights on"
    )
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--toy", action="store_true", help=f"a tiny model with random weights, not {MODEL}")
    model.add_argument("--folder", help="another model, saved in this folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after the first")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if not options.isolated:
        # Ray queries cloud metadata addresses when it starts. The namespace keeps those queries on this host.
        network_namespace.restart_inside([*sys.argv, "--isolated", *download_arguments(options)])
    network_namespace.bring_up_loopback()
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_TOKEN=secrets.token_hex(),  # Without a token, Ray writes one to the home folder.
        HF_HUB_OFFLINE="1",
        PYTHONWARNINGS="ignore:The given NumPy array is not writable",
    )
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as scratch:
        gpus = int(options.device == "cuda")
        ray.init("local", num_cpus=3, num_gpus=gpus, include_dashboard=False, _temp_dir=scratch)
        try:
            compare(options)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
