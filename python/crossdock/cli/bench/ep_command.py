"""`crossdock bench ep`: its options, its processes and its report."""

import os
import tempfile
from typing import Annotated, Any

import typer

import crossdock
from crossdock._runtime.extras import needs_extra
from crossdock.cli.bootstrap import Transports
from crossdock.cli.output import JsonFlag, console, in_bytes, print_json, print_table


def _report(found: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    rows = [
        [
            f"{figure['tokens']:,}",
            figure["what"],
            f"{figure['seconds'] * 1e6:,.0f}",
            f"{figure['floor_seconds'] * 1e6:,.0f}",
            f"{figure['gloo_seconds'] * 1e6:,.0f}" if figure["gloo_seconds"] else "",
            in_bytes(figure["between_ranks_bytes"]),
            str(figure["one_way_trips"]),
            in_bytes(figure["buffer_bytes"]),
        ]
        for figure in found["results"]
    ]
    print_table(
        f"{found['ranks']} ranks on {found['device']}; the slowest rank's medians, sums checked",
        ["Tokens", "", "µs", "Memory floor", "Gloo", "To other ranks", "One-way trips", "Buffers"],
        rows,
    )
    console.print(f"Each proxy carries out {found['proxy_commands_per_second']:,.0f} commands a second.")


def _run_rank(local_rank: int, setup: Any, as_json: bool, ranks: int, store: str | None) -> None:
    import torch
    import torch.distributed as dist

    from crossdock.cli.bench.ep_timing import measure

    if store is None:
        dist.init_process_group("gloo")
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))
        dist.init_process_group("gloo", f"file://{store}", rank=local_rank, world_size=ranks)
    found = measure(setup, local_rank)
    if dist.get_rank() == 0:
        _report(found, as_json)
    dist.destroy_process_group()


def bench_ep(
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N; the GPUs if there are any.")
    ] = None,
    ranks: Annotated[int, typer.Option(min=1, help="Processes to start, unless torchrun has.")] = 2,
    hidden: Annotated[int, typer.Option(min=1)] = 7168,
    num_experts: Annotated[int, typer.Option(min=1)] = 256,
    top_k: Annotated[int, typer.Option(min=1)] = 8,
    decode_tokens: Annotated[int, typer.Option(min=1, help="On each rank.")] = 128,
    prefill_tokens: Annotated[
        int | None, typer.Option(min=1, help="4096 on a GPU, and 1024 on the CPU.")
    ] = None,
    transport: Transports = None,
    as_json: JsonFlag = False,
) -> None:
    """Time dispatch and combine, by default at DeepSeek-V3's shape. Ranks that share a GPU need MPS."""
    if top_k > num_experts:
        raise typer.BadParameter("--top-k can't be more than --num-experts")
    with needs_extra("`bench ep`", "torch"):
        import torch

    from crossdock.cli.bench.ep_timing import Setup

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    prefill_tokens = prefill_tokens or (1024 if device == "cpu" else 4096)
    launched = "LOCAL_RANK" in os.environ
    setup = Setup(
        device,
        hidden,
        num_experts,
        top_k,
        decode_tokens,
        prefill_tokens,
        transport or None,
        None if launched else "127.0.0.1",
    )
    if launched:
        _run_rank(int(os.environ["LOCAL_RANK"]), setup, as_json, ranks, None)
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_run_rank, (setup, as_json, ranks, f"{folder}/store"), ranks)  # type: ignore[no-untyped-call]
        except torch.multiprocessing.ProcessRaisedException as error:
            raise crossdock.Error(str(error).strip().splitlines()[-1]) from None
