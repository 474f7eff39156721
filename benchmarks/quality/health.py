"""Draw what `stats` shows of a healthy run and of two sick ones."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.quality import hard_cases, ours
from benchmarks.quality.drawn import Draw
from benchmarks.quality.training import Signal, build, train, zero_target
from sps_triton import stats

COLOURS = {"polyak": "tab:green", "noise": "tab:blue", "cap": "tab:red", "floor": "tab:gray"}
FINE_TUNE = Draw(network=hard_cases.PYTHIA, start="full", steps=150, batch=8).task()
RUNS: dict[str, Signal] = {
    "healthy": zero_target,
    "a constant of 100 in the loss": lambda step, batch, loss: (loss + 100, 0.0),
    "a loss whose value is zero": lambda step, batch, loss: (0.0, 0.0),
}


def trace(folder: Path, signal: Signal) -> list[dict[str, Any]]:
    """Each step's figures, with its true loss."""
    method, rows = ours.polyak(), []

    def step(optimizer: Any, loss: float, target: float) -> None:
        method.step(optimizer, loss, target)
        rows.append(stats(optimizer))

    losses = list(train(build(FINE_TUNE, folder, 0), replace(method, step=step), FINE_TUNE, 0, signal))
    return [{**row, "loss": loss} for row, loss in zip(rows, losses, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.health", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the files that docs/results.md lists")
    folder, figure = parser.parse_args().data, Figure(figsize=(9, 4.4), layout="constrained")
    losses, sizes = figure.subplots(2, len(RUNS), sharex=True, sharey="row")
    for above, below, (title, signal) in zip(losses, sizes, RUNS.items(), strict=True):
        rows = trace(folder, signal)
        above.plot([row["loss"] for row in rows], color="black", linewidth=0.8)
        above.set_title(title, fontsize="medium")
        for bound, colour in COLOURS.items():
            if points := [(row["step"], row["step_size"]) for row in rows if row["bound"] == bound]:
                below.scatter(*zip(*points, strict=True), s=6, color=colour, label=f"bound: {bound}")
        below.set(yscale="log", xlabel="step")
        below.legend(frameon=False, fontsize="small")
    losses[0].set_ylabel("cross-entropy")
    sizes[0].set_ylabel("step_size")
    figure.savefig(Path(__file__).parent / "results" / "health.png", dpi=110)


if __name__ == "__main__":
    main()
