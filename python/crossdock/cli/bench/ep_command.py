"""The options of `crossdock bench ep`, its processes and its report.

torch is imported only inside functions, so that the other commands work without it.
"""

import os
import tempfile
from typing import TYPE_CHECKING, Annotated, Any

import typer

import crossdock
from crossdock._runtime.extras import needs_extra
from crossdock.cli.options import JsonFlag, Transports, transport_names
from crossdock.cli.output import console, format_bytes, print_json, print_table

if TYPE_CHECKING:
    from crossdock.cli.bench.ep_case import Config


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    rows = [
        [
            f"{row['tokens']:,}",
            row["what"],
            f"{row['seconds'] * 1e6:,.0f}",
            f"{row['floor_seconds'] * 1e6:,.0f}",
            f"{row['gloo_seconds'] * 1e6:,.0f}" if row["gloo_seconds"] else "",
            format_bytes(row["between_ranks_bytes"]),
            f"{format_bytes(row['between_nodes_bytes'])} in {row['between_nodes_messages']:.3g}",
            str(row["one_way_trips"]),
            format_bytes(row["buffer_bytes"]),
        ]
        for row in report["results"]
    ]
    nodes = report["results"][0]["nodes"]
    where = f"{report['ranks']} ranks on {report['device']}, in {nodes} node{'s' if nodes > 1 else ''}"
    traffic = "To other ranks", "To other nodes, in messages", "One-way trips"
    print_table(
        f"{where}; the slowest rank's medians, sums checked",
        ["Tokens", "", "µs", "Memory floor", "Gloo", *traffic, "Buffers"],
        rows,
    )
    console.print(f"Each proxy carries out {report['proxy_commands_per_second']:,.0f} commands a second.")


def _run_rank(local_rank: int, config: "Config", as_json: bool, ranks: int, store: str | None) -> None:
    """`store` is the rendezvous file of the ranks that this command starts. Under torchrun it is None."""
    import torch
    import torch.distributed as dist

    from crossdock.cli.bench.ep_timing import measure

    if store is None:
        dist.init_process_group("gloo")
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))
        dist.init_process_group("gloo", f"file://{store}", rank=local_rank, world_size=ranks)
    report = measure(config, local_rank)
    if dist.get_rank() == 0:
        _print_report(report, as_json)
    dist.destroy_process_group()


def bench_ep(
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N; the GPUs if there are any.")
    ] = None,
    ranks: Annotated[int, typer.Option(min=1, help="Processes to start, unless torchrun has.")] = 2,
    ranks_per_node: Annotated[
        int | None, typer.Option(min=1, help="Split the ranks into nodes, even if they could share memory.")
    ] = None,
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

    from crossdock.cli.bench.ep_case import Config

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    prefill_tokens = prefill_tokens or (1024 if device == "cpu" else 4096)
    under_torchrun = "LOCAL_RANK" in os.environ
    config = Config(
        device,
        hidden,
        num_experts,
        top_k,
        decode_tokens,
        prefill_tokens,
        transport_names(transport),
        None if under_torchrun else "127.0.0.1",
        ranks_per_node,
    )
    if under_torchrun:
        _run_rank(int(os.environ["LOCAL_RANK"]), config, as_json, ranks, None)
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_run_rank, (config, as_json, ranks, f"{folder}/store"), ranks)  # type: ignore[no-untyped-call]
        except torch.multiprocessing.ProcessRaisedException as error:
            raise crossdock.Error(str(error).strip().splitlines()[-1]) from None
