"""Moves SmolLM2-135M from 2 FSDP2 ranks in fp32 to 3 tensor-parallel ranks in bf16, and checks every bit.

It then measures two deltas, and times whole updates in turns with two ways of doing them by Gloo.
"""

import hashlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import crossdock
import torch
import torch.distributed as dist
import torch.multiprocessing
import typer
from crossdock import weights

from benchmarks.verdicts import Verdict, conclude

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINERS, SERVERS = 2, 3
FUSED = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "gate_up", "up_proj": "gate_up"}

Shapes = dict[str, tuple[int, ...]]


def box_of(name: str, shape: tuple[int, ...], server: int) -> tuple[slice, ...]:
    """A rank's part of a tensor, as Megatron and vLLM split it."""
    box = [slice(0, size) for size in shape]
    if len(shape) == 2:
        axis = int("o_proj" in name or "down_proj" in name)
        box[axis] = slice(shape[axis] * server // SERVERS, shape[axis] * (server + 1) // SERVERS)
    return tuple(box)


def digest(tensors: Iterator[torch.Tensor]) -> bytes:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return hashed.digest()


class Trainer:
    def __init__(self, endpoint: crossdock.Endpoint, folder: str, group: Any) -> None:
        import transformers
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        library: Any = transformers
        library.logging.disable_progress_bar()
        self._model = library.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for module in (*self._model.model.layers, self._model):
            fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
        self._optimizer = torch.optim.Adam(self._model.parameters(), lr=1e-6)
        self.parameters = dict(self._model.named_parameters())
        self.source = weights.Source(endpoint, self._model.state_dict(), dtype=torch.bfloat16)
        with torch.no_grad():
            # Later in a run, the master weights are spread between the bf16 values that they round to.
            for parameter in self.parameters.values():
                local = parameter.to_local()
                local *= 1 + (torch.rand_like(local) - 0.5) / 128

    def step(self) -> None:
        tokens = torch.randint(1000, (1, 32))
        self._model(tokens, labels=tokens).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def change_one_percent(self) -> None:
        for parameter in self.parameters.values():
            local = parameter.to_local().view(-1)
            local[torch.rand(len(local)) < 0.01] *= 1.5

    @torch.no_grad()
    def gathered(self) -> Iterator[torch.Tensor]:
        """Rounding comes first, so that Gloo too moves only bf16."""
        return (parameter.detach().bfloat16().full_tensor() for parameter in self.parameters.values())

    def digests(self) -> list[bytes]:
        whole = dict(zip(self.parameters, self.gathered(), strict=True))
        return [
            digest(tensor[box_of(name, tensor.shape, server)] for name, tensor in whole.items())
            for server in range(SERVERS)
        ]


class Server:
    """Holds what a tensor-parallel rank does, with the attention's and the MLP's inputs each fused."""

    def __init__(self, endpoint: crossdock.Endpoint, shapes: Shapes, server: int) -> None:
        self.boxes = {name: box_of(name, shape, server) for name, shape in shapes.items()}
        groups: dict[str, list[str]] = {}
        for name in shapes:
            groups.setdefault(".".join(FUSED.get(part, part) for part in name.split(".")), []).append(name)
        views: dict[str, torch.Tensor] = {}
        for names in groups.values():
            sizes = [[part.stop - part.start for part in self.boxes[name]] for name in names]
            fused = torch.zeros(sum(size[0] for size in sizes), *sizes[0][1:], dtype=torch.bfloat16)
            views |= dict(zip(names, fused.split_with_sizes([size[0] for size in sizes]), strict=True))
        self.tensors = {name: views[name] for name in shapes}
        self.nbytes = sum(tensor.nbytes for tensor in views.values())
        offsets = {name: [part.start for part in box] for name, box in self.boxes.items()}
        shards = {name: weights.Shard(views[name], shapes[name], offsets[name]) for name in shapes}
        self.sink = weights.Sink(endpoint, shards)


class Job:
    """One rank's part in each step. Every rank makes the same calls."""

    def __init__(self, rank: int, folder: str) -> None:
        self._rank, self._version = rank, 0
        trainers = dist.new_group(list(range(TRAINERS)))
        self._receivers = dist.new_group([0, *range(TRAINERS, TRAINERS + SERVERS)])
        endpoint = crossdock.Endpoint()
        self.trainer = Trainer(endpoint, folder, trainers) if rank < TRAINERS else None
        own = self.trainer and {name: tuple(each.shape) for name, each in self.trainer.parameters.items()}
        self._shapes: Shapes = everyones(own)[0]
        self._server = None if self.trainer else Server(endpoint, self._shapes, rank - TRAINERS)
        self._lengths = [torch.Size(shape).numel() // TRAINERS for shape in self._shapes.values()]
        self._buffer = torch.empty(TRAINERS, sum(self._lengths), dtype=torch.bfloat16)
        self.share_moved = 0.0

    def by_crossdock(self, delta: bool = False) -> None:
        self._version += 1
        if self.trainer:
            self.trainer.source.retire(self._version - 1 - delta)
        offers = everyones(self.trainer and self.trainer.source.publish(self._version, delta=delta))
        if self._server:
            (update := self._server.sink.fetch(offers[:TRAINERS], in_place=True)).wait()
            self.share_moved = update.nbytes / self._server.nbytes

    def by_gloo_in_one_buffer(self) -> None:
        """Every tensor of this model has an even number of rows, so the trainers' shards are equally long."""
        if self.trainer:
            own, shards = self._buffer[self._rank], self.trainer.parameters.values()
            for part, shard in zip(own.split_with_sizes(self._lengths), shards, strict=True):
                part.copy_(shard.detach().to_local().view(-1))
            dist.send(own, 0) if self._rank else dist.recv(self._buffer[1], 1)
        if self._rank != 1:
            dist.broadcast(self._buffer, 0, self._receivers)
        if self._server:
            for (name, shape), halves in zip(
                self._shapes.items(), self._buffer.split_with_sizes(self._lengths, 1), strict=True
            ):
                rows, *columns = self._server.boxes[name]
                for number, half in enumerate(halves.view(TRAINERS, -1, *shape[1:])):
                    top = number * len(half)
                    part = half[(slice(max(rows.start - top, 0), max(rows.stop - top, 0)), *columns)]
                    self._server.tensors[name][max(top - rows.start, 0) :][: len(part)] = part

    def by_gloo(self) -> None:
        for tensor in self.trainer.gathered() if self.trainer else ():
            if self._rank == 0:
                dist.broadcast(tensor, 0, self._receivers)
        if self._server:
            for name, shape in self._shapes.items():
                whole = self._buffer[0, : torch.Size(shape).numel()].view(shape)
                dist.broadcast(whole, 0, self._receivers)
                self._server.tensors[name].copy_(whole[self._server.boxes[name]])

    def clear(self) -> None:
        for tensor in self._server.tensors.values() if self._server else ():
            tensor.zero_()

    def verify(self) -> None:
        found = everyones(self._server and digest(iter(self._server.tensors.values())))[TRAINERS:]
        if self.trainer and found != self.trainer.digests():
            raise RuntimeError(f"version {self._version} has not arrived bit for bit")


def everyones(value: Any) -> list[Any]:
    values = [None] * (TRAINERS + SERVERS)
    dist.all_gather_object(values, value)
    return values


def timed(call: Callable[[], None]) -> float:
    dist.barrier()
    start = time.perf_counter()
    call()
    dist.barrier()
    return time.perf_counter() - start


def compare(job: Job, repeats: int) -> list[float]:
    """The median seconds of Gloo tensor by tensor, of Gloo in one buffer, and of crossdock."""
    samples = []
    for repeat in range(repeats + 1):
        for call in (job.by_gloo, job.by_gloo_in_one_buffer, job.by_crossdock):
            job.clear()
            samples.append(timed(call))
            if repeat == repeats:
                job.verify()
    return [statistics.median(samples[start::3]) for start in (3, 4, 5)]


def measure(rank: int, store: str, folder: str, repeats: int, results: Any) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=TRAINERS + SERVERS)
    torch.manual_seed(rank)
    job = Job(rank, folder)
    job.by_crossdock()
    job.verify()
    figures = [max(everyones(job.share_moved))]
    for change in (Trainer.step, Trainer.change_one_percent):
        if job.trainer:
            change(job.trainer)
        figures += [timed(lambda: job.by_crossdock(delta=True)), max(everyones(job.share_moved))]
        job.verify()
    figures += compare(job, repeats) if repeats else []
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        results.put(figures)


def run(repeats: Annotated[int, typer.Option(min=0, help="0 leaves Gloo out")] = 3) -> None:
    """Exits 1 if a target is missed."""
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MODEL, allow_patterns=["config.json", "*.safetensors"])
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CROSSDOCK_LISTEN="127.0.0.1", OMP_NUM_THREADS="1")
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = f"{scratch}/store", folder, repeats, results
        torch.multiprocessing.spawn(measure, arguments, TRAINERS + SERVERS)  # type: ignore[no-untyped-call]
    moved, step_seconds, step_share, seconds, share, *times = results.get()
    print("Every bit has arrived.")
    print(f"A delta of one Adam step at 1e-6: {step_share:.1%} of the bytes, in {1e3 * step_seconds:.0f} ms")
    print(f"A delta of 1% of the values: {share:.1%} of the bytes, in {1e3 * seconds:.0f} ms")
    verdicts = [
        Verdict("bytes moved", "1.05 x the slice", f"{moved:.3f} x", moved <= 1.05),
        Verdict("a delta of 1% of the values", "under 5% of the bytes", f"{share:.1%}", share < 0.05),
    ]
    if times:
        by_tensor, in_one, ours = (1e3 * each for each in times)
        print(f"crossdock: {ours:.0f} ms. Gloo: {by_tensor:.0f} ms by tensor, {in_one:.0f} ms in one buffer")
        ratio = min(by_tensor, in_one) / ours
        verdicts.append(Verdict("against the faster way of Gloo", "3 x", f"{ratio:.1f} x", ratio >= 3))
    raise typer.Exit(conclude(verdicts))


if __name__ == "__main__":
    typer.run(run)
