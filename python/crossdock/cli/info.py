"""`crossdock info`, which prints what `crossdock.info()` finds on this machine."""

from typing import Any

import crossdock
from crossdock.cli.options import JsonFlag
from crossdock.cli.output import console, format_bytes, print_json, print_table, printable


def show_info(as_json: JsonFlag = False) -> None:
    """Show this machine's transports, GPUs, NICs, settings and limits, and any problems in its set-up."""
    report: dict[str, Any] = {"version": crossdock.__version__} | crossdock.info()
    if as_json:
        print_json(report)
        return
    console.print(f"crossdock {crossdock.__version__}\n")
    print_table(
        "Transports",
        ["Name", "Usable", ""],
        [[row["name"], "yes" if row["usable"] else "no", row["detail"]] for row in report["transports"]],
    )
    if report["gpus"]:
        print_table(
            "GPUs",
            ["Device", "Name", "Memory", "SMs", "UUID"],
            [
                [
                    f"cuda:{gpu['index']}",
                    gpu["name"],
                    format_bytes(gpu["memory_bytes"]),
                    str(gpu["sms"]),
                    gpu["uuid"],
                ]
                for gpu in report["gpus"]
            ],
        )
    print_table(
        "NICs",
        ["Name", "Address", "Mb/s", ""],
        [
            [nic["name"], nic["address"], str(nic["speed_mbps"] or ""), "default" if nic["default"] else ""]
            for nic in report["nics"]
        ],
    )
    if report["rdma_ports"]:
        print_table(
            "RDMA ports",
            ["Name", "Link", "Mb/s", "GID", "Class", "Usable"],
            [
                [
                    printable(port["name"]),
                    printable(port["link_layer"]),
                    str(port["speed_mbps"]),
                    port["gid"] and f"{port['gid_index']}: {port['gid']}",
                    str(port["traffic_class"]),
                    "yes" if port["usable"] else f"no: {port['detail']}",
                ]
                for port in report["rdma_ports"]
            ],
        )
    print_table(
        "Settings",
        ["Variable", "Value", ""],
        [
            [
                row["variable"],
                printable(row["value"]),
                printable(row["site"] and f"from {row['site']}") or row["help"],
            ]
            for row in report["settings"]
        ],
    )
    print_table(
        "Limits", ["Name", "Most"], [[name, f"{limit:,}"] for name, limit in report["limits"].items()]
    )
    for problem in report["problems"]:
        console.print(f"Problem: {problem['detail']}.\n Remedy: {problem['remedy']}.\n", soft_wrap=True)
    if not report["problems"]:
        console.print("No problem was found in this machine's set-up.")
