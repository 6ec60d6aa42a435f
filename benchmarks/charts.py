"""Draws the docs' charts from two outputs of `python -m benchmarks --json`: the host's and a GPU's."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from benchmarks.workload import LARGE, SMALL, TINY, Case

CROSSDOCK, OTHER_ENGINE, BARE_LOOP = "#1f6feb", "#8c959f", "#d0d7de"
STYLE: dict[Any, Any] = {"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "crossdock"}


@dataclass(frozen=True)
class Panel:
    title: str
    device: str
    bars: dict[str, tuple[str, str]]  # Each engine's label and colour, by its name in the JSON.


PANELS = (
    Panel(
        "GPU memory, within one GPU",
        "cuda",
        {
            "crossdock: GPU": ("crossdock", CROSSDOCK),
            "NIXL on crossdock: GPU": ("NIXL on crossdock", CROSSDOCK),
            "NIXL: GPU": ("NIXL on UCX", OTHER_ENGINE),
            "NIXL: GPU, packed": ("NIXL, packed", OTHER_ENGINE),
            "plain: contiguous": ("One contiguous copy", BARE_LOOP),
        },
    ),
    Panel(
        "Host memory",
        "cpu",
        {
            "crossdock: allocated": ("crossdock, from allocate", CROSSDOCK),
            "crossdock: ordinary": ("crossdock", CROSSDOCK),
            "NIXL": ("NIXL on UCX", OTHER_ENGINE),
            "NIXL: packed": ("NIXL, packed", OTHER_ENGINE),
            "UCXX": ("UCXX", OTHER_ENGINE),
            "plain: streaming stores": ("One core's bare copy", BARE_LOOP),
        },
    ),
    Panel(
        "Loopback TCP",
        "cpu",
        {
            "crossdock: TCP": ("crossdock", CROSSDOCK),
            "NIXL: TCP": ("NIXL on UCX", OTHER_ENGINE),
            "Mooncake: TCP": ("Mooncake", OTHER_ENGINE),
            "plain: tcp": ("One bare stream", BARE_LOOP),
        },
    ),
)
CHARTS = {
    "large-blocks": (LARGE, "Writing 16,384 scattered blocks of 32 KiB into another process, in GB/s"),
    "small-blocks": (SMALL, "Writing 16,384 scattered blocks of 4 KiB into another process, in GB/s"),
    "latency": (TINY, "Writing 8 bytes into another process, in µs: less is better"),
}


def draw_panel(axes: Axes, panel: Panel, case: Case, run: dict[str, Any]) -> None:
    seconds = {
        row["engine"]: row["seconds"]
        for row in run["figures"]
        if (row["op"], row["case"]) == ("write", case.name)
    }
    engines = [engine for engine in panel.bars if engine in seconds]
    if not engines:
        raise typer.BadParameter(f"the run on {run['hardware']} has no figures for: {panel.title}")
    values = [seconds[name] * 1e6 if case is TINY else case.nbytes / seconds[name] / 1e9 for name in engines]
    labels, colours = zip(*(panel.bars[engine] for engine in engines), strict=True)
    bars = axes.barh(labels, values, color=colours)
    axes.bar_label(bars, [f"{value:,.0f}" if value >= 10 else f"{value:#.2g}" for value in values], padding=3)
    axes.set(xticks=[], xlim=(0, 1.25 * max(values)), ylim=(5.5, -0.5))
    axes.set_title(panel.title, loc="left", fontsize="medium", fontweight="bold")
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(host: Path, gpu: Path, folder: Annotated[Path, typer.Option()] = Path("docs/charts")) -> None:
    runs = {"cpu": json.loads(host.read_text()), "cuda": json.loads(gpu.read_text())}
    folder.mkdir(exist_ok=True)
    with rc_context(STYLE):
        for name, (case, title) in CHARTS.items():
            figure = Figure((11, 3.1), layout=ConstrainedLayoutEngine(w_pad=0.12))
            figure.suptitle(title)
            hardware = f"GPU: {runs['cuda']['hardware']}.  The rest: {runs['cpu']['hardware']}."
            figure.supxlabel(hardware, fontsize="small")
            for axes, panel in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
                draw_panel(axes, panel, case, runs[panel.device])
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    typer.run(draw)
